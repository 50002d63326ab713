"""Which route a call takes, on which backend, and why.

    fused   the kernel does everything
    split   PyTorch makes the projection, and the kernel does the rest
    plain   PyTorch does everything

The choice rests on sizes, dtypes, options and hardware, never on a timing, so that the same call
gives the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..._core import torch_private, warnings
from ..._core.extension import AMX_DTYPES
from . import launchers
from .types import NO_LAYERS, Inputs, Layers, Request

FUSED, SPLIT, PLAIN = NAMES = ("fused", "split", "plain")

forced: str | None = None


class Route(NamedTuple):
    """How a call is shared between a kernel and PyTorch."""

    name: str  # "fused", "split" or "plain"
    backend: str  # "cpp", "triton" or "reference"
    reason: str  # for people to read: its wording may change


Route.__module__ = "sase_fast"


class Unsupported(NamedTuple):
    """Why no kernel can take a call."""

    reason: str
    error: type[Exception]  # for a caller who named a kernel
    fixable: bool = False  # worth a warning to a caller who did not


@contextmanager
def force(route: str | None) -> Iterator[None]:
    """For tests and the profiler: calls that could choose take this route, in every thread."""
    global forced
    before, forced = forced, route
    try:
        yield
    finally:
        forced = before


@torch_private.constant_when_compiled
def _obstacle(kernel: str, device: torch.device) -> tuple[str, bool] | None:
    """Its fields alone, as Dynamo takes only plain constants from here."""
    found = launchers.KERNELS[kernel].obstacle(device)
    return None if found is None else (found.reason, found.wrong_device)


def _unsupported(kernel: str, x: Inputs, layers: Layers) -> Unsupported | None:
    if x.h.dtype == torch.float64:
        return Unsupported("h is float64, expected float32 or 16 bits", TypeError)
    if (lack := torch_private.why_no_kernel()) is not None:
        return Unsupported(lack, RuntimeError, fixable=True)
    if torch_private.forward_mode():
        return Unsupported("it has no forward-mode derivative", NotImplementedError)
    if not x.h.is_meta and (obstacle := _obstacle(kernel, x.h.device)) is not None:
        reason, wrong_device = obstacle
        return Unsupported(reason, ValueError if wrong_device else RuntimeError, fixable=True)
    if layers.ws2 is not None:
        hint = "merge any adapter into its weight, remove its hooks, and leave it unquantised"
        hint = "remove it to use the kernel" if "global hook" in layers.ws2.cause else hint
        reason = f"{layers.ws2.cause}, and the kernel reads that layer and cannot call it; {hint}"
        return Unsupported(reason, TypeError, fixable=True)
    return None


def _better_in_pytorch(x: Inputs) -> str | None:
    """Calls that a kernel runs only if it is asked for by name."""
    if torch_private.jit_tracing():
        return "torch.jit.trace records plain operations"
    for t in x:
        if t is not None and type(t) not in torch_private.PLAIN_TYPES:
            return "an input is a tensor subclass, which may change any operation"
    return "this route was forced" if forced == PLAIN else None


def choose(backend: str, x: Inputs, layers: Layers, tf32: bool = False, warn: bool = True) -> Route:
    """`backend` is the caller's. A kernel that is named runs fused or split, or this raises."""
    if backend == "reference":
        return Route(PLAIN, "reference", "the backend is 'reference'")
    if torch_private.exporting_onnx():
        return Route(PLAIN, "reference", "ONNX takes standard operators")

    kernel = backend
    if backend == "auto":
        if x.h.device.type not in launchers.KERNEL_OF_DEVICE:
            return Route(PLAIN, "reference", f"no kernel runs on {x.h.device.type}")
        if (reason := _better_in_pytorch(x)) is not None:
            return Route(PLAIN, "reference", reason)
        kernel = launchers.KERNEL_OF_DEVICE[x.h.device.type]

    if (unsupported := _unsupported(kernel, x, layers)) is not None:
        reason = f"backend {kernel!r} cannot run: {unsupported.reason}"
        if backend != "auto":
            raise unsupported.error(f'{reason}. backend="auto" would run this in plain PyTorch')
        if warn and unsupported.fixable:
            warnings.warn_of_plain(reason)
        return Route(PLAIN, "reference", reason)

    may_choose = backend == "auto" and forced is None
    if may_choose and (better := launchers.KERNELS[kernel].why_plain(x)) is not None:
        return Route(PLAIN, "reference", better)
    if (wrapped := layers.ws1 or layers.gate) is not None:
        return Route(SPLIT, kernel, f"{wrapped.cause}, so it is called")
    if forced == SPLIT and (x.w1 is not None or x.values is None):  # unless it is split already
        return Route(SPLIT, kernel, "this route was forced")
    if forced is None and (faster := launchers.KERNELS[kernel].why_split(x, tf32)) is not None:
        return Route(SPLIT, kernel, faster)
    return Route(FUSED, kernel, "the kernel can do all of it")


def at_this_size(route: Route, x: Inputs, request: Request, layers: Layers) -> Route:
    """What becomes of the route that `choose` gave. Only these rules depend on B and n."""
    if route.backend != "triton":
        return PLAIN_16 if amx_is_faster(route, x, request, layers) else route
    may_choose = forced is None and layers == NO_LAYERS and not torch_private.tracing()
    if route.name == SPLIT and may_choose and launchers.triton.fuses_float32(x):
        return Route(FUSED, "triton", "three TF32 products beat cuBLAS's float32 at this size")
    return route


PLAIN_16 = Route(PLAIN, "reference", "PyTorch multiplies with this CPU's AMX")


def _has_amx_for(h: torch.Tensor) -> bool:
    """Not for float16, whose scores and gradients would overflow where the kernel's do not."""
    return h.dtype == torch.bfloat16 and h.dtype in AMX_DTYPES and h.is_cpu


def many_hops_for_amx(h: torch.Tensor, r: int, d: int, da: int) -> bool:
    return _has_amx_for(h) and r * (d + da) >= 1 << 13


def amx_is_faster(route: Route, x: Inputs, request: Request, layers: Layers) -> bool:
    """The limits are fitted to bench/results/cpu-drawn-amx.json."""
    if not _has_amx_for(x.h) or route.backend != "cpp" or x.w1 is None:
        return False
    if request.backend != "auto" or forced is not None or layers != NO_LAYERS:
        return False
    if request.partial or request.recompute or request.input_dropout or request.hidden_dropout:
        return False
    if x.cu_seqlens is not None or x.shift is not None:
        return False
    if torch_private.tracing():  # a graph would drop its own node
        return False
    tokens, (da, d) = x.h.shape[:-1].numel(), x.w1.shape
    projection, rest = d * da * (1 + x.gated), x.r * (d + da)  # multiply-adds for each token
    # A small call is mostly overhead. In a huge one, S or the hidden layer may not fit in memory.
    if tokens * (projection + rest) < 1 << 26 or tokens * max(x.r, da) > 1 << 27:
        return False
    if x.padded:  # which the kernel skips, and PyTorch has to zero
        return x.r >= 64 and rest >= 1 << 15
    splits_badly = x.h.stride(-1) != 1 or x.needs_gradients()
    large = splits_badly and launchers.cpp.has_large_projection(x)
    return large or many_hops_for_amx(x.h, x.r, d, da)
