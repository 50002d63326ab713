"""Measuring a step's memory, and estimating whether it fits."""

import ctypes
import re
from pathlib import Path

import torch
from torch import Tensor

from .._ops.pool.launchers import cpp
from .peers import Step
from .workloads import Workload


def estimated_bytes(w: Workload, itemsize: int, train: bool, peers: bool) -> int:
    """Roughly the most that profiling holds at once, in bytes."""
    tokens, units = w.batch * w.n, w.da * (2 if w.gated else 1)
    copies = 2 if train and w.input_grad else 1
    held = itemsize * tokens * w.d * copies + 16 * w.r * (w.batch * w.d + w.da) + 16 * units * w.d
    ours = 4 * tokens * (units + w.r) if train else 0
    eager = itemsize * tokens * ((3 if train else 2) * (units + w.r) + (copies - 1) * w.d)
    truth = 8 * w.n * (2 if train else 1) * (2 * w.d + 2 * units + 3 * w.r)  # one sequence
    return held + max(ours, truth, eager if peers else 0)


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
    if not cpp.obstacle(device):
        cpp.extension.release_scratch()  # so that it is counted too
    try:
        ctypes.CDLL(None).malloc_trim(0)  # freed pages that are still resident would hide use
        Path("/proc/self/clear_refs").write_text("5")  # lowers the mark to what is resident now
    except (AttributeError, OSError):
        return None
    before, result = peak_resident_bytes(), step()
    return max(0, peak_resident_bytes() - before - _result_bytes(result))
