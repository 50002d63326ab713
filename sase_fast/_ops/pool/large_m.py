"""A training call whose M is much larger than its A, as for short sequences with many features.

Backward's δ = rowsum(dM ∘ M) is also rowsum(dA ∘ A). So it takes two calls of the kernel, to dA and
from there, and never reads M. Forward then writes M once, in h's dtype, and the caller gets that.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from . import autograd, kernel
from .types import Inputs, OutputFlags, Outputs, new_grad_outputs

MIN_SIZE = 1 << 19  # of M, to repay the second call
MIN_RATIO = 8  # of M's size to A's


def pays(prepared: kernel.PreparedKernel, saved_flags: OutputFlags, partial: bool) -> bool:
    """The limits were timed on a CPU. dA is made from the saved scores."""
    if prepared.options.backend != "cpp" or partial or not saved_flags.scores:
        return False
    m, a = (math.prod(prepared.shapes[name]) for name in ("m", "attention"))
    return m >= max(MIN_SIZE, MIN_RATIO * a)


class AttentionPoolLargeM(torch.autograd.Function):
    """It has the arguments and results of autograd.AttentionPool."""

    @staticmethod
    def forward(
        ctx: Any,
        prepared: kernel.PreparedKernel,
        flags: OutputFlags,
        saved_flags: OutputFlags,
        *tensors: Any,
    ) -> Any:
        x = Inputs._make(tensors)
        out = kernel.forward(prepared, x, saved_flags, final_m=True)
        autograd.save(ctx, x, prepared.options, out)
        return tuple(out.only(flags)._replace(m=out.m.data))  # with a version counter of its own

    @staticmethod
    def backward(ctx: Any, *douts: Any) -> tuple[Tensor | None, ...]:
        x, saved = autograd.records(ctx.saved_tensors)
        options, grad_outputs = ctx.options, autograd.grad_outputs_of(Outputs._make(douts), saved)
        if not autograd.needs_reference(x, grad_outputs):
            da = autograd.through_kernel(x, options, saved, grad_outputs, ["attention"])
            grad_outputs = new_grad_outputs(dm=grad_outputs.dm, dattention=da["attention"])
            options = autograd.with_dm_to_values_only(options)
        needs = dict(zip(autograd.AttentionPool.NAMES, ctx.needs_input_grad, strict=False))
        return autograd.input_gradients(x, options, saved, grad_outputs, needs)


apply = torch_private.bare_apply(AttentionPoolLargeM)
