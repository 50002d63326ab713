"""The merge rule, for stream chunks and ranks. It is differentiable, and works in float64.

With w_c the share of part c in each hop's softmax sum, M = Σ w_c M_c and G = Σ (w_c w_cᵀ) ∘ G_c.
"""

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


def weighted(part: Partial, share: Tensor) -> tuple[Tensor, Tensor | None]:
    """One part's terms of M and G."""
    rows = share[:, :, None]
    return rows * part.m, None if part.gram is None else rows * rows.mT * part.gram


def merged(first: Partial, second: Partial) -> Partial:
    peak, total, share = shares(
        torch.stack([first.max, second.max]), torch.stack([first.sum, second.sum])
    )
    (m1, g1), (m2, g2) = weighted(first, share[0]), weighted(second, share[1])
    return Partial(m1 + m2, peak, total, None if g1 is None or g2 is None else g1 + g2, None)
