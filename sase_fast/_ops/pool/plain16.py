"""The plain route in bfloat16, so that PyTorch can multiply with AMX.

plain.py widens to float32 and serves every call. This has the operations that a user would write,
and little more, so that it is nearly as fast. routes.py says which calls it takes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, threshold

from ..._core.activations import ACTIVATIONS
from . import plain
from .shapes import for_caller
from .types import Inputs, Options, OutputFlags, Outputs, new_outputs


class _StandIn(torch.autograd.Function):
    """`same` in the graph's place of `given`, which the caller may change in place."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, same: Tensor) -> Tensor:
        ctx.shape = given.shape
        return same.view_as(same)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.reshape(ctx.shape), None


def _scores(h: Tensor, x: Inputs, activation: str, returned: bool) -> Tensor:
    """S as [r, B, n], which is one product, and which the softmax need not transpose."""
    assert x.w1 is not None
    assert x.w2 is not None
    t = ACTIVATIONS[activation](linear(h, x.w1, x.b1))
    if x.gate_weight is not None:
        t = t * linear(h, x.gate_weight, x.gate_bias).sigmoid()
    t = t.flatten(0, 1).T
    if x.b2 is None:
        return (x.w2 @ t).view(x.r, *h.shape[:2])
    b2 = x.b2 if returned else x.b2 * 0  # it cancels in the softmax, and would cost S its digits
    return torch.addmm(b2[:, None], x.w2, t).view(x.r, *h.shape[:2])


def _softmax(s: Tensor, mask: Tensor | None) -> Tensor:
    """[B, r, n], with 0 on padding, also beside a NaN and in a sequence with no real token."""
    if mask is None:
        return s.softmax(-1).transpose(0, 1).contiguous()
    fill = torch.where(mask.any(1, keepdim=True), -torch.inf, 0).to(s.dtype)
    a = s.where(mask, fill).softmax(-1).where(mask, 0)
    return a.transpose(0, 1).contiguous()


def _penalty(a: Tensor) -> Tensor:
    """1 is subtracted in float32, or a small diagonal would be lost in it."""
    gram, identity = a @ a.mT, torch.eye(a.shape[1], dtype=a.dtype, device=a.device)
    beside = (gram * (1 - identity)).square().sum(2).float()
    return (beside + (gram.diagonal(0, 1, 2).float() - 1).square()).sum(1)


def pool(x: Inputs, options: Options, flags: OutputFlags, axes: int | None) -> Outputs:
    mask = plain.real_tokens(x)
    h = plain.zeroed(x.h, mask)
    values = h if x.values is None else plain.zeroed(x.values, mask)

    s, scores, attention = _scores(h, x, options.activation, flags.scores), None, None
    if flags.scores:
        s = s if mask is None else s.where(mask, -torch.inf)
        scores = for_caller(s.transpose(0, 1), s.dtype, axes, copy=True)
        s = scores.view(len(h), x.r, -1).transpose(0, 1)

    a = _softmax(s, mask)
    del s
    if flags.attention and a.requires_grad:
        attention = threshold(a[0] if axes == 2 else a, 0, 0)  # a copy, with no gradient at 0
        a = _StandIn.apply(attention, a.detach())
    elif flags.attention:
        attention = a.clone() if x.needs_gradients() else a  # M may keep `a` for the values'
    penalty = _penalty(a) if flags.penalty else None
    return new_outputs(m=a @ values, scores=scores, attention=attention, penalty=penalty)
