"""The five formulas in plain PyTorch: the definition that the kernels are held to.

The first product is made by the caller, since the split route makes the same one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._terms.dropout import Stream
from .._terms.partial import Partial, finite_max, nonzero_sum

Drop = Callable[[Tensor, Stream], Tensor]


def scores(
    z: Tensor, gate: Tensor | None, relu: bool, drop: Drop, ws2: Callable[[Tensor], Tensor]
) -> Tensor:
    """From the projections z = h w1ᵀ + b1 and the gate's, [B, n, da], to S [B, r, n]."""
    # T = tanh(h w1ᵀ + b1)
    t = drop(torch.relu(z) if relu else torch.tanh(z), Stream.ACTIVATION)
    if gate is not None:
        t = t * drop(torch.sigmoid(gate), Stream.GATE)

    # S = (T w2ᵀ + b2)ᵀ
    return ws2(t).transpose(1, 2)


def pool(s: Tensor, values: Tensor, gram: bool, maximum: Tensor | None) -> Partial:
    """Padding has score −inf and finite values. `maximum` [B, r] stands in for the scores' own."""
    # A = softmax(S), as E / ℓ; a sequence with no real token gets zeros
    if maximum is None:  # the extra column serves n = 0
        maximum = torch.constant_pad_nd(s.detach(), (0, 1), -torch.inf).amax(-1)
    e = (s - finite_max(maximum)[:, :, None]).exp()
    total = e.sum(-1)
    divisor = nonzero_sum(total)[:, :, None]

    # M = A h, dividing last so that a long mean stays exact
    m = e @ values / divisor

    # G = A Aᵀ, from which P = ‖G − I‖²
    g = e @ e.transpose(1, 2) / (divisor * divisor.transpose(1, 2)) if gram else None
    return Partial(m=m, max=maximum, sum=total, gram=g)
