"""Passing a float32 gradient through a 16-bit tensor without losing its digits.

The gradient of a returned A has A's dtype. Rounding it is costly, as the softmax's backward then
subtracts its mean, and float16 can overflow. So the rounded one is shown, and the float32 one is
used, unless a hook or another use of A has changed it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.copies import copy_of
from ..._core.torch_private import has_cpu_memory, needs_dispatcher

_BLOCK = 1 << 20  # elements that are compared at a time, and stay in cache
_FEW = 1 << 14  # beyond these, two vectorised passes beat torch.equal, which is not


def _rounds_to(wide: Tensor, narrow: Tensor) -> bool:
    """Bit for bit."""
    if wide.numel() > _BLOCK:
        return all(map(_rounds_to, wide.flatten().split(_BLOCK), narrow.flatten().split(_BLOCK)))
    expected, found = wide.to(narrow.dtype, copy=True).view(torch.int16), narrow.view(torch.int16)
    if wide.numel() <= _FEW:
        return torch.equal(expected, found)
    return not expected.bitwise_xor_(found).count_nonzero()


def _hook_the_cast(result: Tensor, hook: Callable[[Any, Any], tuple[Tensor] | None]) -> None:
    """A subclass's result has another node after the cast's, so its gradient stays rounded."""
    if type(result) is Tensor and not needs_dispatcher() and result.grad_fn is not None:
        result.grad_fn.register_hook(hook)


class WideGradient:
    """Shared by the autograd nodes after and before one such tensor."""

    def __init__(self) -> None:
        self._sent: dict[object, tuple[Tensor, Tensor]] = {}  # by sender: in float32, and rounded

    def send(self, wide: Tensor, dtype: torch.dtype, sender: object = None) -> Tensor:
        """In a second derivative, the softmax's backward is a sender too."""
        if wide.dtype == dtype:
            return wide
        self._sent[sender] = wide, (rounded := copy_of(wide, dtype))
        return rounded

    def receive(self, arrived: Tensor) -> Tensor:
        sent, self._sent = self._sent.values(), {}
        for wide, rounded in sent:
            if arrived is rounded:  # a hook may still have changed it in place
                if has_cpu_memory(arrived):
                    return wide if _rounds_to(wide, arrived) else arrived
                return torch.where(arrived == wide.to(arrived.dtype), wide, arrived)
        if len(sent) < 2 or torch.is_grad_enabled():  # equal values may have other histories
            return arrived
        # Autograd has added them up. Zeros and overflows alone would not show a hook's factor.
        total = functools.reduce(torch.add, (wide for wide, _ in sent))
        again = functools.reduce(torch.add, (wide.to(arrived.dtype) for wide, _ in sent))
        same = torch.isclose(arrived, again, rtol=0, atol=0, equal_nan=True).all()
        return torch.where(same & arrived.nan_to_num(0, 0, 0).any(), total, arrived)

    def widen(self, narrow: Tensor, dtype: torch.dtype, share: bool = False) -> Tensor:
        """A cast whose backward sends: the gradient of M and P, or another `share`."""
        wide, narrow_dtype = narrow.to(dtype), narrow.dtype  # a hook must not hold the tensor
        sender = object() if share else None

        def send(_: Any, grads: Any) -> tuple[Tensor] | None:
            return None if grads[0] is None else (self.send(grads[0], narrow_dtype, sender),)

        if wide is not narrow:
            _hook_the_cast(wide, send)
        return wide

    def receive_in_cast(self, narrow: Tensor) -> None:
        """Where a cast of PyTorch's own made the tensor."""

        def receive(_: Any, grads: Any) -> tuple[Tensor] | None:
            return None if grads[0] is None else (self.receive(grads[0]).float(),)

        _hook_the_cast(narrow, receive)
