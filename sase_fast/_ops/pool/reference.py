"""The formulas from the projection to M and G, in plain PyTorch. plain.py puts them together.

They are steps apart because a caller may hold S or A, and the split route shares the projection.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.activations import ACTIVATIONS
from .partial import Partial, finite_max, nonzero_sum
from .types import DropoutSite

Drop = Callable[[Tensor, DropoutSite], Tensor]


def scores(
    z: Tensor, gate: Tensor | None, activation: str, drop: Drop, ws2: Callable[[Tensor], Tensor]
) -> Tensor:
    """From the projections z = h w1ᵀ + b1 and the gate's, [B, n, da], to S [B, r, n]."""
    # T = tanh(h w1ᵀ + b1)
    t = drop(ACTIVATIONS[activation](z), DropoutSite.ACTIVATION)
    if gate is not None:
        t = t * drop(torch.sigmoid(gate), DropoutSite.GATE)

    # S = (T w2ᵀ + b2)ᵀ
    return ws2(t).transpose(1, 2)


class SoftmaxTerms(NamedTuple):
    """A = E / ℓ, not yet divided."""

    e: Tensor  # [B, r, n]
    max: Tensor  # [B, r]
    sum: Tensor


def softmax(s: Tensor, maximum: Tensor | None) -> SoftmaxTerms:
    """Padding has score −inf. `maximum` [B, r] stands in for the scores' own."""
    # A = softmax(S); a sequence with no real token gets zeros
    if maximum is None:  # the extra column serves n = 0
        maximum = torch.constant_pad_nd(s.detach(), (0, 1), -torch.inf).amax(-1)
    e = (s - finite_max(maximum)[:, :, None]).exp()
    return SoftmaxTerms(e=e, max=maximum, sum=e.sum(-1))


def pool(a: SoftmaxTerms, values: Tensor, gram: bool) -> Partial:
    """Padding has finite values."""
    # M = A h, dividing last so that a long mean stays exact
    divisor = nonzero_sum(a.sum)[:, :, None]
    m = a.e @ values / divisor

    # G = A Aᵀ, from which P = ‖G − I‖²
    g = a.e @ a.e.transpose(1, 2) / (divisor * divisor.transpose(1, 2)) if gram else None
    return Partial(m=m, max=a.max, sum=a.sum, gram=g)
