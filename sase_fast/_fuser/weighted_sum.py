"""M = A h for a model that keeps its own softmax, where the kernel has made M beside the scores.

M has to depend on the model's A, so dA is PyTorch's product. The kernel's backward gets dM only for
Aᵀ dM. It adds that to the scorer's share as it writes dh, which is the gain.
"""

from typing import Any

import torch
from torch import Tensor

from .._core import torch_private


class WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, m: Tensor, a: Tensor, h: Tensor) -> Tensor:
        ctx.save_for_backward(a, a.clone(), h)  # a write to `.data` leaves no other trace
        return m.detach()

    @staticmethod
    def backward(ctx: Any, dm: Tensor) -> tuple[Tensor | None, ...]:
        a, a_in_forward, h = ctx.saved_tensors
        da = dm @ h.mT
        # A second derivative has to pass through the model's A. Compiled autograd cannot add None.
        needs_product = torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling()
        if needs_product or not torch.equal(a, a_in_forward):
            return None, da, a.mT @ dm
        return dm, da, None


_apply = torch_private.bare_apply(WeightedSum)


def weighted_sum(m: Tensor | None, a: Tensor, h: Tensor) -> Tensor:
    """[B, r, d], from [B, r, n] and [B, n, d]. `m` is None where the kernel's A differs."""
    return a @ h if m is None or torch_private.forward_mode() else _apply(m, a, h)
