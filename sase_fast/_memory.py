"""How much memory is free."""

import os
import re
from pathlib import Path

import torch

GIB = 2**30


def bytes_in(file: str, field: str) -> int:
    """From a file under /proc, which counts in KiB."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path(file).read_text())[0])


def available(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if not Path("/proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free, container = bytes_in("/proc/meminfo", "MemAvailable"), Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return free if limit == "max" else min(free, int(limit))


def require_room(what: str, need: int, device: torch.device, advice: str) -> None:
    if need > (room := available(device)):
        raise ValueError(
            f"{what} needs about {need / GIB:,.1f} GiB of memory, "
            f"and {room / GIB:,.1f} GiB is free; {advice}"
        )
