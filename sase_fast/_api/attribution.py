"""Saying so when the gradient of a kernel's A or S is asked for, as attribution methods do.

A kernel makes M and P beside A and S, not from them, so their share of that gradient is missing.
Passing it through would cost every training step a product, so only the plain route does.
"""

import sys
import warnings
import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .. import _torch

_GRAD = torch.autograd.grad.__code__
_THE_REFERENCE = 'pass or set backend="reference"'
_DEPTH = 4  # of the frames between torch.autograd.grad and a hook


def _inputs_of_grad() -> list[Any]:
    """Those of any torch.autograd.grad under way. Autograd has no way to tell a node of them."""
    found: list[Any] = []
    frame: FrameType | None
    for frame in sys._current_frames().values():  # a GPU's backward runs in a thread of its own
        for _ in range(_DEPTH + 1):
            if frame is None:
                break
            if frame.f_code is _GRAD:
                given = frame.f_locals["inputs"]
                given = given.values() if isinstance(given, Mapping) else given
                found += [given] if isinstance(given, Tensor | GradientEdge) else given
            frame = frame.f_back
    return found


def _names(given: Any, output: Tensor) -> bool:
    if isinstance(given, GradientEdge):
        return given.node is output.grad_fn and given.output_nr == output.output_nr
    return given is output


class _Watch:
    """A gradient hook that changes nothing."""

    __torch_unserializable__ = True  # or torch.save would warn of it

    def __init__(self, name: str, output: Tensor, mend: str) -> None:
        self.name, self.output, self.mend = name, weakref.ref(output), mend
        self.hooks = _torch.hooks_beside(output.register_hook(self))  # they outlive the tensor

    def __call__(self, _: Tensor | None) -> None:
        if torch.compiler.is_compiling():
            return
        output, asked = self.output(), len(self.hooks() or ()) > 1
        if output is not None and not asked:
            asked = output.retains_grad or any(_names(t, output) for t in _inputs_of_grad())
        if asked:
            warnings.warn(
                f"the gradient of sase-fast's {self.name} leaves out what passes through the other "
                f"outputs, as they are all made at once. For attribution, {self.mend}. "
                "The gradients of the inputs and weights are right",
                RuntimeWarning,
                stacklevel=2,
            )


def watch(name: str, output: Tensor, m: Tensor, mend: str = _THE_REFERENCE) -> None:
    """`output` is what the caller gets, and `m` is as the op gave it."""
    if not output.requires_grad or torch.compiler.is_compiling():
        return
    if _torch.transforming() or _torch.jit_tracing():
        return
    hook = _Watch(name, output, mend)
    if m.requires_grad and output.grad_fn is not m.grad_fn:  # backward may never reach it
        m.register_hook(hook)
