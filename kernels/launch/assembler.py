"""Keeping Hopper's binaries away from ptxas 12.8, which Triton 3.6 and 3.7 use for them.

It may build a wgmma's shared-memory descriptor from the wrong registers, at about one set of sizes
in a hundred. The kernel then reads other data, or faults and spoils the CUDA context. Those
releases also bring a later ptxas, for Blackwell.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import triton

from .replay import INTERPRETED

FIRST_FIXED = (12, 9)

_lock = threading.Lock()  # Triton's setting is the whole process's


@contextmanager
def newer_ptxas() -> Iterator[dict[str, int]]:
    """Around a compilation for the current device. Gives the options to compile with."""
    if INTERPRETED:
        yield {}
        return
    tools = triton.knobs.nvidia
    with _lock, tools.scope():
        hopper = triton.runtime.driver.active.get_current_target().arch // 10 == 9
        if hopper and tuple(map(int, tools.ptxas.version.split("."))) < FIRST_FIXED:
            tools.ptxas = tools.ptxas_blackwell.path
            # Triton's disk cache goes by the first ptxas that the process used. This option is
            # 12.8's own default, and keeps binaries that 12.8 made from being found.
            yield {"ptx_version": 87}
        else:
            yield {}
