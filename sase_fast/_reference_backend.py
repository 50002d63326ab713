"""The reference behind the op's signature: wide sums, dropout and packed batches."""

from contextlib import nullcontext

import torch
from torch import Tensor

from . import _reference
from ._dropout import Stream, dropout
from ._signature import DIFFERENTIABLE, Inputs, Partial


def autocast_dtype(h: Tensor) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled() or h.is_meta:
        return None
    kind = h.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def owners(offsets: Tensor, total: int) -> Tensor:
    """The sequence of each token in a packed batch, [total]."""
    starts = offsets[1:-1].clamp(0, total)
    opened = offsets.new_zeros(total + 1).scatter_add(0, starts, torch.ones_like(starts))
    return opened.cumsum(0)[:total]


def _padded(x: Inputs, offsets: Tensor) -> tuple[Inputs, Tensor]:
    """A packed batch as a padded one, and the packed row [B, n] of each of its tokens."""
    total, lengths = x.h.shape[1], offsets[1:] - offsets[:-1]
    n = total if x.h.is_meta or not x.sequences else lengths.max().item()
    torch._check(n >= 0)
    positions = torch.arange(n, device=offsets.device)
    rows = (offsets[:-1, None] + positions).clamp(0, total - 1)
    values = None if x.values is None else x.values[0, rows]
    mask = positions < lengths[:, None]
    return x._replace(h=x.h[0, rows], values=values, mask=mask, offsets=None), rows


def partial(x: Inputs, gram: bool, scores: bool, maximum: Tensor | None = None) -> Partial:
    (batch, n, _), offsets, device = x.h.shape, x.offsets, x.h.device
    wide = torch.promote_types(x.h.dtype, torch.float32)
    widened = [None if t is None else t.to(wide) for t in x.floats]
    x = Inputs._make([*widened, *x[DIFFERENTIABLE:]])
    if offsets is None:
        rows = torch.arange(batch * n, device=device).view(batch, n)
    else:
        x, rows = _padded(x, offsets)

    def drop(t: Tensor, stream: Stream) -> Tensor:
        rate = x.input_drop if stream == Stream.INPUT else x.hidden_drop
        return dropout(t, rate, x.seeds[int(stream)], rows) if rate and x.seeds is not None else t

    casting = autocast_dtype(x.h) is not None
    with torch.autocast(device.type, enabled=False) if casting else nullcontext():
        result = _reference.pool(x, drop, gram, maximum)
    s = result.scores
    assert s is not None
    if scores and offsets is not None:
        owner = owners(offsets, n)
        s = s[owner, :, torch.arange(n, device=device) - offsets[owner]].t()[None]
    return result._replace(scores=s.contiguous() if scores else None)
