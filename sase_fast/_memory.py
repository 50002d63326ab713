"""How much memory is free."""

from pathlib import Path

import psutil
import torch

GIB = 2**30
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")  # psutil reports the whole host


def available(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free: int = psutil.virtual_memory().available
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return free if limit == "max" else min(free, int(limit))


def require_memory(what: str, need: int, device: torch.device, advice: str) -> None:
    if need > (free := available(device)):
        raise ValueError(
            f"{what} needs about {need / GIB:,.1f} GiB of memory, "
            f"and {free / GIB:,.1f} GiB is free; {advice}"
        )
