"""Which backend runs, and why one cannot."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, cast

import torch
from torch import Tensor

from ._signature import Inputs, Upstream

NAMES = ("auto", "cpp", "triton", "reference")
_KERNEL_OF_DEVICE = {"cpu": "cpp", "cuda": "triton"}
_MODULES = {"cpp": "sase_fast._cpp", "triton": "sase_fast.kernels"}


class Launcher(Protocol):
    def forward(self, x: Inputs, outputs: Sequence[Tensor | None]) -> None: ...
    def backward(self, x: Inputs, up: Upstream, grads: Sequence[Tensor | None]) -> None: ...


@functools.cache
def launcher(backend: str) -> Launcher:
    return cast(Launcher, importlib.import_module(_MODULES[backend]))


@functools.cache
def obstacle(backend: str, device: torch.device) -> str | None:
    """Why a kernel cannot run on this device, if it cannot."""
    try:
        launcher(backend)
    except ImportError as error:
        folder = Path(__file__).parent
        if (error.name or "").split(".")[0] == "triton":
            return f"Triton cannot be imported ({error}); install the extra sase-fast[triton]"
        if (folder.parent / "setup.py").exists():
            return (
                f"Python imported the unbuilt source folder {folder}; start it in another "
                "directory, or install with `pip install -e .`"
            )
        return f"it cannot be imported ({error}); reinstall sase-fast"
    if backend == "triton":
        from . import kernels

        return kernels.obstacle(device)
    return None if device.type == "cpu" else f"h is on {device}, expected the CPU"


@functools.cache
def _automatic(device: torch.device) -> str:
    backend = _KERNEL_OF_DEVICE.get(device.type)
    if backend is None:
        return "reference"
    if reason := obstacle(backend, device):
        message = f"sase-fast is using its slow reference, as backend {backend!r} cannot run"
        warnings.warn(f"{message}: {reason}", RuntimeWarning, stacklevel=2)
        return "reference"
    return backend


def _settle(backend: str, device: torch.device) -> str:
    if backend == "auto":
        return _automatic(device)
    if device.type == "meta" or not (reason := obstacle(backend, device)):
        return backend
    wrong_device = reason.startswith("h is on")
    raise (ValueError if wrong_device else RuntimeError)(
        f"backend {backend!r} cannot run: {reason}"
    )


def exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


# What torch.compiler.assume_constant_result does, without its slow import of Dynamo and Triton.
# Traced by torch 2.11, is_exporting() would be true under torch.compile as well.
_settle._dynamo_marked_constant = True  # type: ignore[attr-defined]
exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def choose(backend: str, h: Tensor) -> str:
    if backend == "reference" or (exporting() and torch.onnx.is_in_onnx_export()):
        return "reference"
    if h.dtype == torch.float64:
        if backend == "auto":
            return "reference"
        raise TypeError(f"h is float64, expected float32 or 16 bits for backend {backend!r}")
    if torch.autograd.forward_ad._current_level >= 0:
        if backend == "auto":
            return "reference"
        raise NotImplementedError(
            f"backend {backend!r} has no forward-mode derivative; use 'auto' or 'reference'"
        )
    return _settle(backend, h.device)


obstacle("cpp", torch.device("cpu"))  # loaded now, so that it learns of any later fork
