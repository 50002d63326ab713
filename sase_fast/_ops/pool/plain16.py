"""The plain route in h's own 16-bit dtype, so that PyTorch can multiply with AMX.

plain.py widens to float32 and serves every call. This has the operations that a user would write,
and little more, so that it is as fast as they are. routes.py says which calls it takes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, threshold

from ..._core.activations import ACTIVATIONS
from . import plain
from .shapes import for_caller
from .types import Inputs, Options, OutputFlags, Outputs, new_outputs

_MODERATE = 2.0**32  # no product of such a bfloat16 with weights or gradients overflows


class _StandIn(torch.autograd.Function):
    """`same` in the graph's place of `given`, which the caller may change in place."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, same: Tensor, real: Tensor | None) -> Tensor:
        ctx.shape, ctx.real = given.shape, real
        return same.view_as(same)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad if ctx.real is None else grad * ctx.real  # or it would tell of the padding
        return grad.reshape(ctx.shape), None, None


def _is_moderate(t: Tensor) -> bool:
    """Then a weight of 0 is enough to hide its padding, and looking is quicker than a copy."""
    if t.dtype != torch.bfloat16:
        return False
    low, high = (t if t.stride(-1) == 1 else t.mT).detach().aminmax()
    return low.item() > -_MODERATE and high.item() < _MODERATE


def _scores(h: Tensor, x: Inputs, activation: str) -> Tensor:
    """S as [r, B, n], which is one product, and which the softmax need not transpose."""
    assert x.w1 is not None
    assert x.w2 is not None
    t = ACTIVATIONS[activation](linear(h, x.w1, x.b1))
    if x.gate_weight is not None:
        t = t * linear(h, x.gate_weight, x.gate_bias).sigmoid()
    t = t.flatten(0, 1)
    s = x.w2 @ t.T if x.b2 is None else torch.addmm(x.b2[:, None], x.w2, t.T)
    return s.view(x.r, *h.shape[:2])


def _softmax(s: Tensor, mask: Tensor | None, harmless: bool) -> Tensor:
    """[B, r, n], with 0 on padding, also beside a NaN and in a sequence with no real token."""
    if mask is None or harmless:
        return s.softmax(-1).transpose(0, 1).contiguous()
    a = s.masked_fill(~mask.any(1, keepdim=True), 0).softmax(-1)
    return a.masked_fill(~mask, 0).transpose(0, 1).contiguous()


def _penalty(a: Tensor) -> Tensor:
    identity = torch.eye(a.shape[1], dtype=a.dtype, device=a.device)
    return torch.baddbmm(identity, a, a.mT, beta=-1).square().sum(2).float().sum(1)


def pool(x: Inputs, options: Options, flags: OutputFlags, axes: int | None) -> Outputs:
    h, values, mask = x.h, x.pooled, plain.real_tokens(x)
    harmless = mask is None or (
        bool(mask.any(1).all()) and all(_is_moderate(t) for t in (h, x.values) if t is not None)
    )
    if not harmless:
        h = plain.zeroed(h, mask)
        values = h if x.values is None else plain.zeroed(values, mask)

    s, scores, attention = _scores(h, x, options.activation), None, None
    if mask is not None and harmless and not flags.scores:  # a sum is quicker than a fill
        s = s + torch.where(mask, 0, -torch.inf).to(s.dtype)
    elif mask is not None:
        s = s.masked_fill(~mask, -torch.inf)
    if flags.scores:
        scores = for_caller(s.transpose(0, 1), s.dtype, axes, copy=True)
        s = scores.view(len(h), x.r, -1).transpose(0, 1)

    a = _softmax(s, mask, harmless)
    del s
    if flags.attention and a.requires_grad:
        attention = threshold(a[0] if axes == 2 else a, 0, 0)  # a copy, with no gradient at 0
        real = None if mask is None else mask[:, None].to(a.dtype)
        a = _StandIn.apply(attention, a.detach(), real)
    elif flags.attention:
        attention = a.clone() if x.needs_gradients() else a  # M may keep `a` for the values'
    penalty = _penalty(a) if flags.penalty else None
    return new_outputs(m=a @ values, scores=scores, attention=attention, penalty=penalty)
