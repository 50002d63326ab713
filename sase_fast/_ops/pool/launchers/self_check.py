"""Under backend="auto", a GPU's binaries must pass a small call before they get a real one.

They are compiled on the user's machine, by a compiler and for a card that no test may have met.
The check sits at the launch, so it serves compiled and exported programs too, and backward.
"""

import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._core import warnings
from ...._core.padding import is_being_captured
from .. import plain
from ..types import NO_LAYERS, Gradients, GradOutputs, Inputs, Options, Outputs
from . import probe

if TYPE_CHECKING:
    from ....kernels.launch import Launch

SWITCH = "SASE_FAST_FIRST_USE_CHECK"

failures: dict[Hashable, str] = {}  # one failure disables all of a layer's binaries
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


def guard(launch: "Launch") -> None:
    launch.stand_in = _stands_in
    _launches.add(launch)


def _fault(launch: "Launch", x: Inputs, records: tuple[Any, ...]) -> str | None:
    try:
        with torch.inference_mode(False), torch.no_grad():  # its tensors will need gradients
            return probe.fault_of(launch, x, *records)
    except probe.LaunchError as error:
        return f"it does not compile or start ({summary(error.__cause__ or error)})"


def _disable(x: Inputs, fault: str) -> None:
    reason = failures[_layer(x)] = f"the Triton kernel failed its first use on this GPU: {fault}"
    for launch in list(_launches):  # or a recorded call would still start the layer's binaries
        launch.forget_calls()
    warnings.warn_of_plain(
        f"{reason}. Another Triton release, or deleting a stored tuning, may fix it"
    )


def _leave_out_of_graph(x: Inputs) -> None:
    """A check waits for the GPU, which a capture forbids. So does PyTorch with a packed batch."""
    reason = "a CUDA graph is being captured before the Triton kernel's first-use check"
    advice = "Run the same call once before capturing"
    if x.cu_seqlens is not None:
        raise RuntimeError(f"{reason}, and a packed batch needs the kernel. {advice}")
    warnings.warn_of_plain(f"{reason}. {advice}")


def _hidden_layer(x: Inputs, options: Options) -> Tensor:
    """As kernels/layout.py has it, for a backward that does run the kernels."""
    from ....kernels.layout import padded

    if x.w1 is not None:
        x = plain.split(x._replace(h=x.h.float()), options, NO_LAYERS)
    halves = [x.h if options.gelu else x.h.relu() if options.relu else x.h.tanh()]
    halves += [] if x.gate is None else [x.gate.sigmoid()]
    return torch.cat([pad(t, (0, padded(x.da) - x.da)) for t in halves], 2).flatten(0, 1)


def _forward_in_pytorch(launch: "Launch", x: Inputs, out: Outputs) -> None:
    results = probe.reference_outputs(x, launch.options, out)
    if out.hidden is not None:
        with torch.no_grad():
            results = results._replace(hidden=_hidden_layer(x, launch.options))
    for t, result in zip(out, results, strict=True):
        if t is not None and result is not None:
            t.copy_(result)


def _backward_in_pytorch(
    launch: "Launch", x: Inputs, saved: Outputs, grad_outputs: GradOutputs, grads: Gradients
) -> None:
    found = probe.reference_gradients(x, launch.options, saved, grad_outputs, grads)
    for name, result in found.items():
        getattr(grads, name).copy_(result)


def _stands_in(launch: "Launch", x: Inputs, *records: Any) -> bool:
    """Does the call in PyTorch, unless its binaries pass. The records are those of the call."""
    if failure_of(x) is None:
        key = launch.binaries(), *map(_dtypes, (x, *records))
        if key in _passed or os.environ.get(SWITCH) == "0":
            return False
        if is_being_captured(x.h):
            _leave_out_of_graph(x)
        elif (fault := _fault(launch, x, records)) is None:
            _passed.add(key)
            return False
        else:
            _disable(x, fault)
    if isinstance(records[-1], Gradients):
        _backward_in_pytorch(launch, x, *records)
    else:
        _forward_in_pytorch(launch, x, *records)
    return True
