"""The launchers of the two kernels."""

from . import cpp, triton
from .protocol import Kernel

NAMES = ("auto", "cpp", "triton", "reference")
KERNELS: dict[str, Kernel] = {"cpp": cpp, "triton": triton}
KERNEL_OF_DEVICE = {"cpu": "cpp", "cuda": "triton"}
