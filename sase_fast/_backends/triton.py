"""Loading the Triton kernels, which are imported only when a call needs them."""

import functools

import torch

from .._terms.inputs import Inputs, Options
from .launch import Launch, Obstacle, import_obstacle

SPLITS = False


@functools.cache
def obstacle(device: torch.device) -> Obstacle | None:
    try:
        from ..kernels import launch, maths
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "triton":
            return import_obstacle(error)
        return Obstacle(f"Triton cannot be imported ({error}); install the extra sase-fast[triton]")
    if device.type == "cpu" and maths.INTERPRETED:
        return None
    if device.type != "cuda":
        expected = "a CUDA device, or the CPU under TRITON_INTERPRET=1"
        return Obstacle(f"h is on {device}, expected {expected}", wrong_device=True)
    if torch.version.hip:
        return Obstacle("the kernels are for NVIDIA GPUs")
    if (capability := launch.hardware(device)[0]) < 80:
        return Obstacle(f"this GPU is sm_{capability}, and the kernels need sm_80 or later")
    return None


def why_split(x: Inputs) -> str | None:
    return None


def hidden_layout(x: Inputs) -> tuple[tuple[int, ...], torch.dtype]:
    from ..kernels import layout

    return layout.hidden_shape(x), x.h.dtype


def launch_for(x: Inputs, options: Options, direct: bool) -> Launch:
    from ..kernels import launch

    return launch.Launch(options)
