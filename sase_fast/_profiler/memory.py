"""Measuring a step's memory."""

import ctypes
import re
import sys
from pathlib import Path

import torch
from torch import Tensor

from .._ops.pool.launchers import cpp
from .timing import Step


def _result_bytes(result: object) -> int:
    parts = result if isinstance(result, tuple) else (result,)
    return sum(t.nbytes for t in parts if isinstance(t, Tensor))


def peak_resident_bytes() -> int:
    """Linux's high-water mark for this process, which psutil does not report."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def extra_bytes(step: Step, device: torch.device) -> int | None:
    """A step's peak beyond its inputs, outputs and gradients. None where the system cannot tell."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, result = torch.cuda.memory_allocated(device), step()
        return max(0, torch.cuda.max_memory_allocated(device) - before - _result_bytes(result))
    if sys.platform != "linux":  # no other can lower its high-water mark
        return None
    if not cpp.obstacle(device):
        cpp.extension.release_scratch()  # so that it is counted too
    try:
        ctypes.CDLL(None).malloc_trim(0)  # freed pages that are still resident would hide use
        Path("/proc/self/clear_refs").write_text("5")  # lowers the mark to what is resident now
    except (AttributeError, OSError):
        return None
    before, result = peak_resident_bytes(), step()
    return max(0, peak_resident_bytes() - before - _result_bytes(result))
