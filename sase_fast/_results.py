"""From the op's partial result to what the caller asked for."""

from typing import Any

import torch
from torch import Tensor

from . import _autograd, _reference
from ._reference_backend import owners
from ._signature import Inputs, Partial, finite_max, nonzero_sum


def attention(part: Partial, offsets: Tensor | None) -> Tensor:
    """A = exp(S − max) / ℓ."""
    assert part.scores is not None
    statistics = finite_max(part.max), nonzero_sum(part.sum)
    if offsets is None:
        maximum, total = (t[:, :, None] for t in statistics)
    else:
        owner = owners(offsets, part.scores.shape[2])
        maximum, total = (t.t().index_select(1, owner) for t in statistics)
    # The fill also drops gradients that arrive on padding, such as the NaN of 0 · log 0.
    return ((part.scores - maximum).exp() / total).masked_fill(part.scores == -torch.inf, 0)


def _cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    # Backward reads M and S, so the caller gets copies that may be changed in place.
    if t.dtype != dtype:
        return t.to(dtype)
    return t.clone() if t.requires_grad or torch._C._are_functorch_transforms_active() else t


def finish(
    part: Partial,
    dtype: torch.dtype,
    unbatched: bool,
    want_attention: bool = False,
    scores: bool = False,
    offsets: Tensor | None = None,
) -> Any:
    """M, or the tuple of M, A, P and S. There is a P when `part` has a Gram matrix."""
    per_sequence = unbatched and offsets is None  # a packed h has two axes, and yet a batch
    m = _cast(part.m, dtype)
    results = [m[0] if per_sequence else m]
    if want_attention:
        a = attention(part, offsets).to(dtype).contiguous()
        results.append(a[0] if unbatched else a)
    if part.gram is not None:
        p = _reference.penalty(part.gram).to(torch.promote_types(dtype, torch.float32))
        results.append(p[0] if per_sequence else p)
    if scores:
        assert part.scores is not None
        s = _cast(part.scores, dtype)
        results.append(s[0] if unbatched else s)
    return results[0] if len(results) == 1 else tuple(results)


def pooled(
    x: Inputs, unbatched: bool, want_attention: bool, penalty: bool, scores: bool, recompute: bool
) -> Any:
    part = _autograd.partial(x, bool(penalty), bool(want_attention or scores), recompute)
    return finish(part, x.h.dtype, unbatched, want_attention, scores, x.offsets)
