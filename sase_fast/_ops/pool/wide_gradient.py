"""Passing a float32 gradient through a 16-bit tensor without losing its digits.

The gradient of a returned A has A's dtype. Rounding it is costly, as the softmax's backward then
subtracts its mean, and float16 can overflow. So the rounded one is shown, and the float32 one is
used, unless a hook or another use of A has changed it.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core.torch_private import observed


class WideGradient:
    """Shared by the autograd nodes after and before one such tensor."""

    def __init__(self) -> None:
        self._sent: tuple[Tensor, Tensor] | None = None  # in float32, and rounded

    def send(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        if wide.dtype == dtype:
            return wide
        self._sent = wide, (rounded := wide.to(dtype))
        return rounded

    def receive(self, arrived: Tensor) -> Tensor:
        sent, self._sent = self._sent, None
        if sent is None or arrived is not sent[1]:
            return arrived
        wide = sent[0]
        again = wide.to(arrived.dtype)  # a hook may also have changed it in place
        if arrived.is_cpu and not observed():  # where reading the answer stops nothing
            return wide if torch.equal(arrived, again) else arrived
        return torch.where(arrived == again, wide, arrived)

    def across(self, narrow: Tensor, widened: Tensor) -> None:
        """For two casts of PyTorch's own: the one that made `narrow`, and one that took it."""

        def send(_: Any, grads: Any) -> tuple[Tensor] | None:
            return None if grads[0] is None else (self.send(grads[0], dtype),)

        def receive(_: Any, grads: Any) -> tuple[Tensor] | None:
            return None if grads[0] is None else (self.receive(grads[0]).float(),)

        assert narrow.grad_fn is not None
        assert widened.grad_fn is not None
        dtype = narrow.dtype  # a hook that held the tensor would never be freed
        widened.grad_fn.register_hook(send)
        narrow.grad_fn.register_hook(receive)
