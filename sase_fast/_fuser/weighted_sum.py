"""M = A h for a model that keeps its own softmax, where the kernel has made M beside the scores.

M has to depend on the model's A, so dA is PyTorch's product. The kernel's backward gets dM only for
the values' gradient Aᵀ dM. It adds that to the scorer's as it writes dh, which is the gain.
"""

from typing import Any

import torch
from torch import Tensor

from .._core import torch_private


class WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, m: Tensor, a: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(a, values)
        return m.detach()

    @staticmethod
    def backward(ctx: Any, dm: Tensor) -> tuple[Tensor | None, ...]:
        a, values = ctx.saved_tensors
        da = dm @ values.mT
        # A second derivative has to pass through the model's A, and not through the kernel's.
        return (None, da, a.mT @ dm) if torch.is_grad_enabled() else (dm, da, None)


_apply = torch_private.bare_apply(WeightedSum)


def weighted_sum(m: Tensor | None, a: Tensor, values: Tensor) -> Tensor:
    """[B, r, dv], from [B, r, n] and [B, n, dv]. `m` is None where the kernel's A differs."""
    return a @ values if m is None or torch_private.forward_mode() else _apply(m, a, values)
