"""The softmax's backward, as a function of the A that the caller holds.

torch.softmax saves its output for backward, so a second derivative sends that output a gradient.
Our nodes save theirs too, but only for its history, as the caller may change it in place.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from . import partial
from .shapes import for_caller
from .wide_gradient import WideGradient


def zeros_for(saved: Tensor) -> Tensor:
    """Zeros whose gradient goes to a saved output, whatever that holds."""
    with torch.enable_grad():
        zeros = saved.clone()
    zeros.detach().zero_()
    return zeros


def backward(
    a: Tensor, da: Tensor, cu_seqlens: Tensor | None, returned: Tensor, gradient: WideGradient
) -> Tensor:
    """dS = A (dA − Σ A dA), [B, r, n]. A is the constant `a`, with the history of `returned`."""
    da = da.to(a.dtype)
    da = torch.where(a == 0, da.nan_to_num(0, 0, 0), da)  # such as the NaN of 0 · log 0
    if torch.is_grad_enabled():
        a = a + gradient.widen(zeros_for(returned), a.dtype, share=True)
    if cu_seqlens is None:
        return a * (da - (a * da).sum(2, keepdim=True))
    owner, terms = partial.owners(cu_seqlens, a.shape[2]), a * da
    sums = terms.new_zeros((*a.shape[:2], cu_seqlens.shape[0] - 1)).index_add(2, owner, terms)
    return a * (da - sums.index_select(2, owner))


class _Softmax(torch.autograd.Function):
    """From S to the caller's copy of A. Its values, `a`, are already made."""

    generate_vmap_rule = True

    @staticmethod
    def forward(s: Tensor, a: Tensor, cu_seqlens: Any, gradient: Any, dtype: Any, axes: int) -> Any:
        return for_caller(a, dtype, axes, copy=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, a, cu_seqlens, ctx.gradient, *_ = inputs
        ctx.save_for_backward(a, cu_seqlens, output)

    @staticmethod
    def backward(ctx: Any, da: Tensor) -> Any:
        a, cu_seqlens, returned = ctx.saved_tensors
        ds = backward(a, ctx.gradient.receive(da), cu_seqlens, returned, ctx.gradient)
        return ds, None, None, None, None, None


def can_attach(a: Tensor) -> bool:
    """A tracer would lose the node, which also has no rule for forward mode or functionalize."""
    if torch.compiler.is_compiling() or torch_private.exporting() or torch_private.fx_tracing():
        return False
    if torch_private.forward_mode() or torch_private.functionalizing():
        return False
    # A subclass with __torch_function__ returns a view of each result, also of torch.softmax's.
    return type(a) is Tensor or not torch.overrides.has_torch_function((a,))


def attach(
    s: Tensor,
    a: Tensor,
    cu_seqlens: Tensor | None,
    gradient: WideGradient,
    dtype: torch.dtype,
    axes: int,
) -> Tensor:
    """The caller's copy of a = softmax(s), with the backward above."""
    returned: Tensor = _Softmax.apply(s, a.detach(), cu_seqlens, gradient, dtype, axes)
    torch_private.forget_saved_values(returned)
    return returned
