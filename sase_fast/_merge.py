"""The merge rule, for stream chunks and ranks. It is differentiable, and works in float64.

With w_c the share of part c in each hop's softmax sum, M = Σ w_c M_c and G = Σ (w_c w_cᵀ) ∘ G_c.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._signature import Partial, finite_max, nonzero_sum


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
    return Partial(m.sum(0), peak, total, None if gram is None else gram.sum(0), None)
