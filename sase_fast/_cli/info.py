"""`sase-fast info`."""

import torch

from .. import _backends
from .._profiler.measure import machine
from .common import out


def info() -> None:
    """Show versions, backends and the instruction set, and why a backend is missing."""
    cpu = torch.device("cpu")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else cpu
    facts = machine(device) | {"threads": torch.get_num_threads()}
    for backend, place in (("cpp", cpu), ("triton", device)):
        reason = _backends.obstacle(backend, place)
        if reason and reason.startswith("h is on"):
            reason = "torch sees no CUDA device"
        facts[f"backend {backend}"] = f"missing: {reason}" if reason else f"available on {place}"
    facts["backend reference"] = "available"
    if not _backends.obstacle("cpp", cpu):
        from .. import _C

        choices = ", ".join(_C.instruction_sets())
        facts["instruction set"] = f"{_C.instruction_set()} (this CPU runs {choices})"
        facts["thread pool"] = "torch's" if _C.shares_torch_threads() else "started on each call"
    for name, value in facts.items():
        out.print(f"{name:<18} {value}")
