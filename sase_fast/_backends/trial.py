"""Under backend="auto", a GPU's binaries must pass a small call before they get a real one.

They are compiled on the user's machine, by a compiler and for a card that no test may have met.
The trial sits at the launch, so it serves compiled and exported programs too, and backward.
"""

import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch

from .._terms.inputs import Inputs
from .._terms.outputs import Arriving, Gradients, Outputs
from . import fallback, small_call

if TYPE_CHECKING:
    from ..kernels.launch import Launch

SWITCH = "SASE_FAST_FIRST_USE_CHECK"

failures: dict[Hashable, str] = {}  # one failure bars all of a layer's binaries
_passed: set[Hashable] = set()
_launches: "WeakSet[Launch]" = WeakSet()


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


def put_on_trial(launch: "Launch") -> None:
    launch.stand_in = _stands_in
    _launches.add(launch)


def _fault(launch: "Launch", x: Inputs, records: tuple[Any, ...]) -> str | None:
    try:
        with torch.inference_mode(False), torch.no_grad():  # its tensors will need gradients
            if isinstance(records[-1], Gradients):
                return small_call.backward_fault(launch, x, *records)
            return small_call.forward_fault(launch, x, *records)
    except small_call.LaunchError as error:
        return f"it does not compile or start ({summary(error.__cause__ or error)})"


def _bar(x: Inputs, fault: str) -> None:
    reason = failures[_layer(x)] = f"the Triton kernel failed its first use on this GPU: {fault}"
    for launch in list(_launches):  # a recorded backward would read what PyTorch has not saved
        launch.forget_calls()
    fallback.warn_of_plain(
        f"{reason}. Another Triton release, or deleting a stored tuning, may mend it"
    )


def _forward_in_pytorch(launch: "Launch", x: Inputs, out: Outputs) -> None:
    for t, result in zip(out, small_call.reference_outputs(x, launch.options, out), strict=True):
        if t is not None:  # the hidden layer has no result, and backward will not read it
            t.zero_() if result is None else t.copy_(result)


def _backward_in_pytorch(
    launch: "Launch", x: Inputs, saved: Outputs, arriving: Arriving, grads: Gradients
) -> None:
    found = small_call.reference_gradients(x, launch.options, saved, arriving, grads)
    for name, result in found.items():
        getattr(grads, name).copy_(result)


def _stands_in(launch: "Launch", x: Inputs, *records: Any) -> bool:
    """Does the call in PyTorch, unless its binaries pass. The records are those of the call."""
    if failure_of(x) is None:
        key = launch.binaries(), *map(_dtypes, (x, *records))
        if key in _passed or os.environ.get(SWITCH) == "0":
            return False
        if _capturing(x):
            launch.forget_calls()  # so that this one is not recorded, and a later one is checked
            return False
        if (fault := _fault(launch, x, records)) is None:
            _passed.add(key)
            return False
        _bar(x, fault)
    if isinstance(records[-1], Gradients):
        _backward_in_pytorch(launch, x, *records)
    else:
        _forward_in_pytorch(launch, x, *records)
    return True
