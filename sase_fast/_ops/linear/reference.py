"""The layer in torch's own operations, and the kernel's backward in a differentiable form."""

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.activations import ACTIVATIONS
from ..._core.dropout import dropout
from .types import Inputs, Options


def _zeroed(t: Tensor, mask: Tensor | None) -> Tensor:
    """Padding may hold NaN, which a product with zero would keep."""
    return t if mask is None else torch.where(mask.unsqueeze(-1), t, 0)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    activation: str | None,
    p: float,
) -> Tensor:
    y = functional.linear(_zeroed(x, mask), weight, bias)
    if activation is not None:
        y = ACTIVATIONS[activation](y)
    return _zeroed(functional.dropout(y, p) if p else y, mask)


def _through_activation(
    grad: Tensor, saved: Tensor, activation: str, mask: Tensor | None
) -> Tensor:
    if activation == "relu":
        return torch.where(saved, grad, 0)
    z = _zeroed(saved, mask)
    if activation == "tanh":
        return grad * (1 - z.tanh().square())
    return torch.ops.aten.gelu_backward(grad, z)  # type: ignore[no-any-return]


def gradients(
    x: Inputs, options: Options, saved: Tensor | None, dy: Tensor, dz: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Of x, the weight and the bias. `dz` is what a second derivative sends to the saved z."""
    grad = _zeroed(dy.float(), x.mask)
    if x.seeds is not None:
        rows = grad.reshape(1, -1, grad.shape[-1])
        grad = dropout(rows, options.drop, x.seeds[0]).view(grad.shape)
    if options.activation is not None and saved is not None:
        grad = _through_activation(grad, saved, options.activation, x.mask)
    grad = grad if dz is None else grad + dz
    rows = grad.reshape(-1, grad.shape[-1])
    tokens = None if x.x is None else _zeroed(x.x.float(), x.mask).reshape(-1, x.x.shape[-1])
    return (
        None if x.weight is None else _zeroed(grad @ x.weight.float(), x.mask),
        None if tokens is None else rows.t() @ tokens,
        rows.sum(0),
    )
