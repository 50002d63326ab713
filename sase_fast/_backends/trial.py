"""Under backend="auto", a GPU's binaries must pass a small call before they get a real one.

They are compiled on the user's machine, by a compiler and for a card that no test may have met.
The trial sits at the launch, so it serves compiled and exported programs too, and backward.
"""

import os
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch

from .._terms.inputs import Inputs
from .._terms.outputs import Arriving, Gradients, Outputs
from . import small_call

if TYPE_CHECKING:
    from ..kernels.launch import Launch

SWITCH = "SASE_FAST_FIRST_USE_CHECK"

failures: dict[Hashable, str] = {}  # one failure bars all of a layer's binaries
_passed: set[Hashable] = set()


def _layer(x: Inputs) -> Hashable:
    return x.h.device, x.h.dtype, x.pooled.shape[-1], x.da, x.r


def failure_of(x: Inputs) -> str | None:
    return failures.get(_layer(x)) if failures else None


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].strip():.200}"


def _dtypes(record: Any) -> Hashable:
    return tuple([None if t is None else t.dtype for t in record])


def _capturing(x: Inputs) -> bool:
    if not x.h.is_cuda:
        return False
    with torch.cuda.device(x.h.device):
        return torch.cuda.is_current_stream_capturing()


class OnTrial:
    """A launch for which PyTorch stands in, unless its binaries have passed."""

    ROUNDS_GRADIENTS = True

    def __init__(self, launch: "Launch", x: Inputs) -> None:
        self.launch, self.layer = launch, _layer(x)
        self.binaries = launch.binaries(), _dtypes(x)

    def _trusted(self, x: Inputs, variant: Hashable, fault: Callable[[], str | None]) -> bool:
        if failures and self.layer in failures:
            return False
        key = self.binaries, self.launch.tf32, variant
        if key in _passed or os.environ.get(SWITCH) == "0" or _capturing(x):
            return True
        # Inside an op autograd is switched off, and this switches it on for the reference.
        with torch.inference_mode(False), torch.no_grad():
            try:
                found = fault()
            except small_call.LaunchError as error:
                found = f"it does not compile or start ({summary(error.__cause__ or error)})"
        if found is None:
            _passed.add(key)
            return True
        reason = f"the Triton kernel failed its first use on this GPU: {found}"
        said_before = reason in failures.values()
        failures[self.layer] = reason
        if not said_before:
            mend = "Another Triton release, or deleting a stored tuning, may mend it"
            message = f"sase-fast is using plain PyTorch, which is slower, as {reason}. {mend}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False

    def forward(self, x: Inputs, out: Outputs) -> None:
        if self._trusted(x, _dtypes(out), lambda: small_call.forward_fault(self.launch, x, out)):
            self.launch.forward(x, out)
            return
        found = small_call.reference_outputs(x, self.launch.options, out)
        for t, result in zip(out, found, strict=True):
            if t is not None:  # the hidden layer has no result, and backward will not read it
                t.zero_() if result is None else t.copy_(result)

    def backward(self, x: Inputs, saved: Outputs, arriving: Arriving, grads: Gradients) -> None:
        def fault() -> str | None:
            return small_call.backward_fault(self.launch, x, saved, arriving, grads)

        if self._trusted(x, (_dtypes(saved), _dtypes(arriving), _dtypes(grads)), fault):
            self.launch.backward(x, saved, arriving, grads)
            return
        found = small_call.reference_gradients(x, self.launch.options, saved, arriving, grads)
        for name, result in found.items():
            getattr(grads, name).copy_(result)
