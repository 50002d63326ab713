"""A stand-in GPU: Triton's own compiler and launcher, over a libcuda that runs nothing.

CPU tensors stand for CUDA ones, and outputs hold garbage. It shows what is compiled, what starts,
and the host's time. It needs a process in which Triton's interpreter is off.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from sase_fast.kernels.launch import card
from triton.backends.nvidia import driver as nvidia

from sase_fast._core.plan_cache import PLANS
from sase_fast._ops.pool.launchers import triton as backend


class Chip(NamedTuple):
    processors: int
    shared_kb: int  # for one block


CHIPS = {
    75: Chip(40, 64),
    80: Chip(108, 163),
    86: Chip(82, 99),
    90: Chip(132, 227),
    100: Chip(148, 227),
    103: Chip(148, 227),
    120: Chip(170, 99),
}
_folder = tempfile.TemporaryDirectory()  # Triton links against the library on later launches too


@functools.cache
def _stub():
    library = Path(_folder.name, "libcuda.so.1")
    source = Path(__file__).with_name("libcuda_stub.c")
    flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-I", nvidia.include_dirs[0]]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = _folder.name
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def counter(name):
    return ctypes.c_long.in_dll(_stub(), name).value


def launches():
    return counter("launches")


def install(capability=90):
    """Makes it Triton's active driver, in place of any other, with the shipped tiles."""
    ctypes.c_int.in_dll(_stub(), "shared_bytes").value = 1024 * CHIPS[capability].shared_kb
    ctypes.c_int.in_dll(_stub(), "processors").value = CHIPS[capability].processors

    driver = nvidia.CudaDriver.__new__(nvidia.CudaDriver)  # its constructor asks torch for a GPU
    driver.utils, driver.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher
    driver.get_device_capability = lambda _: divmod(capability, 10)
    # Binaries are kept by the device's index, so each chip has its own.
    driver.get_current_device, driver.get_current_stream = lambda: capability, lambda _: 0
    driver.get_active_torch_device = lambda: torch.device("cpu")
    triton.runtime.driver.set_active(driver)

    os.environ["XDG_CACHE_HOME"] = _folder.name
    card.card_of.cache_clear()
    for known in (PLANS, backend._usable):
        known.clear()
