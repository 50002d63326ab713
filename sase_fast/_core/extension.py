"""Loading the C++ extension, or saying why a kernel cannot run."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

import torch

from . import torch_private, warnings

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# In these, PyTorch multiplies with this CPU's AMX, at up to 16 times an FMA's rate. We do not.
AMX_DTYPES = {
    dtype
    for dtype, flag in ((torch.bfloat16, "amx_bf16"), (torch.float16, "amx_fp16"))
    if torch.cpu.get_capabilities().get(flag)
}


class Obstacle(NamedTuple):
    """Why a kernel cannot run, with the remedy if there is one."""

    reason: str
    wrong_device: bool = False  # the kernel is sound, and h is somewhere else


def warn_if_unusable(obstacle: Obstacle | None) -> str | None:
    """Why no C++ kernel can run on this install or this torch, if so."""
    lack = torch_private.why_no_kernel() if obstacle is None else obstacle.reason
    if lack is not None:
        warnings.warn_of_plain(f"backend 'cpp' cannot run: {lack}")
    return lack


def import_obstacle(error: ImportError) -> Obstacle:
    if error.name == "sase_fast._C" and isinstance(error, ModuleNotFoundError):
        return Obstacle(
            "it is not built, as after an install that found no C++ compiler (c++, or what CXX "
            "names); install g++ or Clang, then install sase-fast again with pip's "
            "--force-reinstall --no-deps --no-cache-dir"
        )
    return Obstacle(f"it cannot be imported ({error}); reinstall sase-fast")


def load_extension(records: Mapping[str, Any]) -> Obstacle | None:
    """Imports sase_fast._C, which reads these named tuples by position, under these names.

    Call it on import, so that the extension learns of any later fork.
    """
    try:
        built = getattr(import_module("sase_fast._C"), "FIELDS", {})
    except ImportError as error:
        return import_obstacle(error)
    if any(built.get(name) != list(record._fields) for name, record in records.items()):
        return Obstacle("the extension was built from other sources; reinstall sase-fast")
    return None
