"""The Triton kernels and their launchers. Nothing in this package is public."""

from .launch import backward, forward, obstacle

__all__ = ["backward", "forward", "obstacle"]
