"""Loading the Triton kernels, which are imported only when a call needs them, and their routes."""

import functools
from collections.abc import Callable

import torch

from ...._core import torch_private
from ...._core.extension import Obstacle, import_obstacle
from ..types import Inputs, Options
from . import self_check
from .protocol import Launch


def _driver_obstacle(device: torch.device) -> Obstacle | None:
    from ....kernels.launch import card

    expected = "a CUDA device, or the CPU under TRITON_INTERPRET=1"
    elsewhere = Obstacle(f"h is on {device}, expected {expected}", wrong_device=True)
    try:
        if device.type != card.served_device_type():
            return elsewhere
    except Exception as error:
        if device.type != "cuda":
            return elsewhere
        return Obstacle(
            f"Triton's driver does not start ({self_check.summary(error)}); "
            "it needs a C compiler and Python's headers"
        )
    if torch.version.hip or device.type not in ("cuda", "cpu"):
        return Obstacle("the kernels are for NVIDIA GPUs")
    if (capability := card.card_of(device).capability) < 80:
        return Obstacle(f"this GPU is sm_{capability}, and the kernels need sm_80 or later")
    return None


_usable: set[torch.device] = set()


def obstacle(device: torch.device) -> Obstacle | None:
    if device in _usable:
        return None
    try:
        from ....kernels import maths
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "triton":
            return import_obstacle(error)
        remedy = "on Linux, install the extra sase-fast[triton]"
        return Obstacle(f"Triton cannot be imported ({error}); {remedy}")
    found = None if device.type == "cpu" and maths.INTERPRETED else _driver_obstacle(device)
    if found is None:
        _usable.add(device)
    return found


@torch_private.constant_when_compiled
def _threshold(name: str, device: torch.device) -> int:
    from ....kernels.launch import card

    return int(getattr(card.card_of(device).thresholds, name))


def why_split(x: Inputs, tf32: bool) -> str | None:
    if x.w1 is None or x.h.is_meta:
        return None
    if x.h.dtype == torch.float32:  # cuBLAS would follow torch's setting, and not the caller's
        return None if tf32 else "cuBLAS multiplies float32 faster"
    from ....kernels.tiles import projection_width

    da, d = x.w1.shape
    width = projection_width(d, 2 * da if x.gated else da)
    if width > _threshold("most_fused_width", x.h.device):
        return "cuBLAS makes so wide a projection faster"
    return None


def cublas_has_tf32() -> bool:
    """Torch's setting. A checkpoint ignores it, so that both of its passes take the same route."""
    return torch_private.allows_tf32() and not torch_private.saved_tensor_hooks(False)


def fuses_float32(x: Inputs) -> bool:
    """Whether, at this B and n, the kernel makes a float32 projection faster than cuBLAS."""
    if x.h.dtype != torch.float32 or x.w1 is None or x.h.is_meta or cublas_has_tf32():
        return False
    from ....kernels.launch import batch_spec, layer_spec
    from ....kernels.launch.card import card_of
    from ....kernels.schedule import float32_fusion_pays

    card, layer = card_of(x.h.device), layer_spec(x._replace(values=None))  # not checked yet
    return card.fast_tf32 and float32_fusion_pays(layer, batch_spec(x), card.processors)


def why_plain(x: Inputs) -> str | None:
    if x.w2 is None:
        return None
    if not torch.compiler.is_compiling() and (failure := self_check.failure_of(x)) is not None:
        return failure
    if x.h.dtype == torch.float32 and x.r > _threshold("most_float32_hops", x.h.device):
        return "PyTorch is faster on this GPU with so many hops in float32"
    return None


@functools.cache
def _hidden_shape() -> Callable[[Inputs], tuple[int, int]]:
    from ....kernels import layout

    return layout.hidden_shape


def hidden_layout(x: Inputs, narrow: bool = False) -> tuple[tuple[int, ...], torch.dtype]:
    return _hidden_shape()(x), x.h.dtype


def launch_for(x: Inputs, options: Options, direct: bool) -> Launch:
    from ....kernels import launch

    prepared = launch.Launch(x, options, direct)
    if options.auto:
        self_check.guard(prepared)
    return prepared
