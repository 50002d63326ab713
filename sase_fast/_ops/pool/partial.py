"""A result over some of the tokens: how parts merge, and how A and P follow from the whole.

With w_c the share of part c in each hop's softmax sum, M = Σ w_c M_c and G = Σ (w_c w_cᵀ) ∘ G_c.
The merge is differentiable, and works in float64.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.torch_private import PLAIN_TYPES
from .types import Outputs


class Partial(NamedTuple):
    """The fields are those of Outputs."""

    m: Tensor
    max: Tensor
    sum: Tensor
    gram: Tensor | None

    @staticmethod
    def of(out: Outputs) -> "Partial":
        assert out.max is not None
        assert out.sum is not None
        return Partial(m=out.m, max=out.max, sum=out.sum, gram=out.gram)


def finite_max(maximum: Tensor) -> Tensor:
    """What to subtract from the scores: with no token, −inf − (−inf) would be NaN."""
    return maximum.masked_fill(maximum == -torch.inf, 0)


def nonzero_sum(total: Tensor) -> Tensor:
    """What to divide by: with no token, 0 / 0 would be NaN."""
    return total.masked_fill(total == 0, 1)


def widened(t: Tensor) -> Tensor:
    return t if t.is_mps else t.double()  # Apple's GPUs have no float64


def shares(maxima: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From the parts' max and sum [parts, B, r]: the whole's max and sum, and each part's share."""
    maxima = widened(maxima.detach())
    peak = maxima.amax(0)
    restated = widened(sums) * (maxima - finite_max(peak)).exp()
    total = restated.sum(0)
    return peak, total, restated / nonzero_sum(total)


def weighted(m: Tensor, gram: Tensor | None, share: Tensor) -> tuple[Tensor, Tensor | None]:
    """A part's terms of M and G."""
    rows = share[..., None]
    return rows * m, None if gram is None else rows * rows.mT * gram


def merged(parts: Sequence[Partial]) -> Partial:
    def stacked(field: str) -> Tensor:
        return torch.stack([getattr(part, field) for part in parts])

    peak, total, share = shares(stacked("max"), stacked("sum"))
    m, gram = weighted(stacked("m"), None if parts[0].gram is None else stacked("gram"), share)
    return Partial(m=m.sum(0), max=peak, sum=total, gram=None if gram is None else gram.sum(0))


def owners(cu_seqlens: Tensor, total: int) -> Tensor:
    """The sequence of each token in a packed batch, [total]."""
    starts = cu_seqlens[1:-1].clamp(0, total)
    opened = cu_seqlens.new_zeros(total + 1).scatter_add(0, starts, torch.ones_like(starts))
    return opened.cumsum(0)[:total]


def attention(scores: Tensor, maximum: Tensor, total: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """A = exp(S − max) / ℓ."""
    maximum, total = finite_max(maximum), nonzero_sum(total)
    if cu_seqlens is None:
        maximum, total = maximum[:, :, None], total[:, :, None]
    else:
        owner = owners(cu_seqlens, scores.shape[2])
        maximum, total = maximum.t().index_select(1, owner), total.t().index_select(1, owner)
    a = (scores - maximum).exp() / total
    # The fill also drops gradients that arrive where A is 0, such as the NaN of 0 · log 0.
    return a.masked_fill((scores == -torch.inf) | (a == 0), 0)


def centred(gram: Tensor) -> Tensor:
    """G − I."""
    if type(gram) not in PLAIN_TYPES:  # a DTensor does not mix with a plain tensor
        return gram - gram.new_ones(gram.shape[-1]).diag()
    return gram - torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)


def penalty(gram: Tensor) -> Tensor:
    """P = ‖A Aᵀ − I‖², one per sequence."""
    return centred(gram).square().sum((1, 2))
