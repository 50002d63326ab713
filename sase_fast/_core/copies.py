"""Copies and casts of tensors that may be large."""

import torch
from torch import Tensor

from .torch_private import has_cpu_memory, needs_dispatcher

try:
    from sase_fast._C import prefer_huge_pages
except ImportError:  # extension.py says why, to a call that needs it

    def prefer_huge_pages(address: int, size: int, /) -> None:
        pass


_LARGE_BYTES = 4 << 20


def copy_of(t: Tensor, dtype: torch.dtype) -> Tensor:
    """In huge pages if it is large, or page faults could take a sixth of a training step."""
    size = 0 if needs_dispatcher() else t.numel() * dtype.itemsize  # a graph's may be unknown
    if size < _LARGE_BYTES or not has_cpu_memory(t):
        return t.clone() if t.dtype == dtype else t.to(dtype)
    copy = torch.empty_like(t, dtype=dtype)
    prefer_huge_pages(copy.data_ptr(), size)
    return copy.copy_(t)
