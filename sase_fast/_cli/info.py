"""`sase-fast info`."""

import torch

from .._ops.pool import launchers
from .._ops.pool.launchers import cpp
from .._profiler.measure import machine
from .common import out


def info() -> None:
    """Show versions, backends and the instruction set, and why a backend is missing."""
    cpu = torch.device("cpu")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else cpu
    facts = machine(device) | {"threads": torch.get_num_threads()}
    for backend, place in (("cpp", cpu), ("triton", device)):
        state = f"available on {place}"
        if obstacle := launchers.KERNELS[backend].obstacle(place):
            reason = "torch sees no CUDA device" if obstacle.wrong_device else obstacle.reason
            state = f"missing: {reason}"
        facts[f"backend {backend}"] = state
    facts["backend reference"] = "available"
    if not cpp.obstacle(cpu):
        choices = ", ".join(cpp.extension.instruction_sets())
        facts["instruction set"] = f"{cpp.extension.instruction_set()} (this CPU runs {choices})"
        facts["tf32 products"] = cpp.extension.tf32_arithmetic()
        facts["bfloat16 products"] = cpp.extension.bfloat16_arithmetic()
        facts["thread pool"] = (
            "torch's" if cpp.extension.shares_torch_threads() else "started on each call"
        )
    for name, value in facts.items():
        out.print(f"{name:<18} {value}")
