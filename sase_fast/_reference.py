"""The five formulas in plain PyTorch: the definition that the kernels are held to."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ._dropout import Stream
from ._signature import Inputs, Partial, finite_max, nonzero_sum


def pool(
    x: Inputs, drop: Callable[[Tensor, Stream], Tensor], gram: bool, maximum: Tensor | None = None
) -> Partial:
    """Pools a padded batch. `maximum` [B, r] stands in for the scores' own."""
    h, values = x.h, x.values
    if x.mask is not None:  # padding may hold NaN, which a product with 0 would keep
        h = torch.where(x.mask[:, :, None], h, 0)
        values = None if values is None else torch.where(x.mask[:, :, None], values, 0)

    # T = tanh(h w1ᵀ + b1)
    keys = drop(h, Stream.INPUT)
    t = drop((torch.relu if x.relu else torch.tanh)(linear(keys, x.w1, x.b1)), Stream.ACTIVATION)
    if x.wg is not None:
        t = t * drop(torch.sigmoid(linear(keys, x.wg, x.bg)), Stream.GATE)

    # S = (T w2ᵀ + b2)ᵀ
    s = linear(t, x.w2, x.b2).transpose(1, 2)
    if x.shift is not None:
        s = (s + x.shift[:, None, :]).to(x.shift.dtype).to(s.dtype)

    # A = softmax(S) over the real tokens, as E / ℓ; a sequence with none gets zeros
    if x.mask is not None:
        s = torch.where(x.mask[:, None, :], s, -torch.inf)
    if maximum is None:  # the extra column serves n = 0
        maximum = pad(s.detach(), (0, 1), value=-torch.inf).amax(-1)
    e = (s - finite_max(maximum)[:, :, None]).exp()
    total = e.sum(-1)
    divisor = nonzero_sum(total)[:, :, None]

    # M = A h, dividing last so that a long mean stays exact
    m = e @ (h if values is None else values) / divisor

    # G = A Aᵀ
    g = e @ e.transpose(1, 2) / (divisor * divisor.transpose(1, 2)) if gram else None
    return Partial(m, maximum, total, g, s)


def penalty(gram: Tensor) -> Tensor:
    """P = ‖A Aᵀ − I‖², one per sequence."""
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    return (gram - identity).square().sum((1, 2))
