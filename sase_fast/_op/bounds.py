"""Checking and copying what marks the padding. Both are ops too, so that compiled code does."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from .._terms.inputs import Inputs
from .library import Op

_PADDING = [Inputs._fields.index(name) for name in ("mask", "lengths", "cu_seqlens", "shift")]


def checked_bounds(bounds: Tensor, n: int, offsets: bool) -> Tensor:
    """A copy, so that what was checked is what is used."""
    bounds = bounds.clone()
    numbers = bounds.tolist()
    if not offsets:
        if numbers and (min(numbers) < 0 or max(numbers) > n):
            wrong = next(length for length in numbers if not 0 <= length <= n)
            raise ValueError(f"lengths holds {wrong}, expected 0 to n = {n}")
    elif numbers[0] != 0 or numbers[-1] != n:
        raise ValueError(
            f"cu_seqlens runs from {numbers[0]} to {numbers[-1]}, expected 0 to {n} tokens"
        )
    elif numbers != sorted(numbers):
        before, after = next((a, b) for a, b in pairwise(numbers) if a > b)
        raise ValueError(f"cu_seqlens falls from {before} to {after}, expected rising offsets")
    return bounds


CHECKED_BOUNDS = Op("checked_bounds", "Tensor bounds, SymInt n, bool offsets", "Tensor")
CHECKED_BOUNDS.register(
    real=lambda named: checked_bounds(**named), fake=lambda named: torch.empty_like(named["bounds"])
)

# A compiler would drop a clone, and save the original.
COPY = Op("copy_for_backward", "Tensor t", "Tensor")
COPY.register(
    real=lambda named: named["t"].clone(), fake=lambda named: torch.empty_like(named["t"])
)


def with_own_padding(x: Inputs, copy: Callable[[Tensor], Tensor] = torch.clone) -> Inputs:
    """For backward to save: the caller may refill theirs, or have made it in inference mode."""
    tensors = list(x)
    for place in _PADDING:
        if (t := tensors[place]) is not None:
            tensors[place] = copy(t)
    return Inputs(*tensors)  # type: ignore[arg-type]
