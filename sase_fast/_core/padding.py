"""The ways to mark real tokens: masks, lengths, offsets, packed sequences and jagged tensors.

Checking and copying them are ops too, so that compiled code does both.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import torch_private
from .registration import LIBRARY, Op


class Array(Protocol):
    def tolist(self) -> Any: ...


Bounds = Tensor | Sequence[int] | Array


def as_tensor(name: str, bounds: Bounds) -> Tensor:
    """Lengths and cu_seqlens may come as lists or arrays."""
    if isinstance(bounds, Tensor):
        return bounds
    try:
        if hasattr(bounds, "tolist") and not torch.compiler.is_compiling():
            bounds = bounds.tolist()  # torch refuses a reversed or unsigned numpy array
        empty = isinstance(bounds, Sequence) and len(bounds) == 0
        return torch.tensor(bounds, dtype=torch.int64 if empty else None, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} is {bounds!r:.40}, expected a tensor or list of ints") from None


def as_int64(name: str, bounds: Tensor) -> Tensor:
    if bounds.is_floating_point() or bounds.is_complex() or bounds.dtype == torch.bool:
        raise TypeError(f"{name} is {bounds.dtype}, expected integers")
    return bounds.long()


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
torch.library.register_autograd(f"sase_fast::{COPY.name}", lambda _, grad: grad, lib=LIBRARY)


def checked_on_device(bounds: Tensor, n: int, h: Tensor, offsets: bool, direct: bool) -> Tensor:
    # Reading a GPU tensor would stall the stream; there, and in exported graphs, they are clamped.
    if bounds.is_cpu and (direct or not torch_private.exporting()):
        check = checked_bounds if direct else CHECKED_BOUNDS.overload
        bounds = check(bounds, n, offsets)
    return bounds if h.is_cpu else bounds.to(h.device, non_blocking=True)


def unpack(packed: PackedSequence) -> tuple[Tensor, Tensor]:
    """Tokens [B, n, d] and their mask, in the caller's order.

    One gather. The backward of pad_packed_sequence copies the whole batch once per distinct length.
    """
    data, sizes = packed.data, packed.batch_sizes
    if data.dim() != 2:
        raise ValueError(f"a PackedSequence holds {list(data.shape)}, expected [tokens, d]")
    ranks = packed.unsorted_indices
    if ranks is None:
        ranks = torch.arange(int(sizes[0]), device=data.device)
    sizes = sizes.to(data.device, non_blocking=True)
    mask = ranks[:, None] < sizes
    # Padding repeats some real token, which the mask then hides.
    rows = (sizes.cumsum(0) - sizes + ranks[:, None]).clamp(max=data.shape[0] - 1)
    return data.index_select(0, rows.flatten()).unflatten(0, rows.shape), mask


def is_jagged(t: object) -> bool:
    return isinstance(t, Tensor) and t.layout == torch.jagged


def is_being_captured(t: Tensor) -> bool:
    """Whether work on t's GPU now goes into a CUDA graph, where nothing may read a value."""
    if not t.is_cuda:
        return False
    with torch.cuda.device(t.device):
        return torch.cuda.is_current_stream_capturing()


def _can_be_read(t: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or t.is_meta or is_being_captured(t))


def jagged_as_packed(name: str, nested: Tensor, trim: bool) -> tuple[Tensor, Tensor]:
    """With `trim`, rows that the offsets skip are cut off on a GPU too, as A and S need."""
    if nested.dim() != 3 or torch_private.ragged_axis(nested) != 1:
        raise ValueError(f"{name} is jagged with shape {list(nested.shape)}, expected [B, j, d]")
    tokens, offsets, lengths = torch_private.parts_of_jagged(nested)
    if lengths is None:
        # Offsets may leave tokens out at either end. The op skips those by itself, which spares a
        # wait for the GPU.
        if (trim or offsets.is_cpu) and _can_be_read(offsets):
            starts = offsets.tolist()
            first, last = starts[0], starts[-1]
            if (first, last) != (0, len(tokens)):
                return tokens[first:last], offsets - first
        return tokens, offsets

    # There are holes between the sequences.
    cu_seqlens = torch.constant_pad_nd(lengths.cumsum(0), (1, 0))
    skipped = (offsets[:-1] - cu_seqlens[:-1]).repeat_interleave(lengths)
    return tokens[torch.arange(skipped.shape[0], device=tokens.device) + skipped], cu_seqlens
