"""Copies and casts, in huge pages if they are large.

torch asks for none, and the page faults of a new tensor then take several times as long as filling
it. The cast of a pathology slide to bfloat16 would take as long as its pooling.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .torch_private import forward_mode, has_cpu_memory, needs_dispatcher, records_gradients

try:
    from sase_fast._C import prefer_huge_pages
except ImportError:  # extension.py says why, to a call that needs it

    def prefer_huge_pages(address: int, size: int, /) -> None:
        pass


_LARGE_BYTES = 4 << 20


class CopyInHugePages(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, t: Tensor, dtype: torch.dtype, memory_format: torch.memory_format
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dtype = t.dtype
        copy = torch.empty_like(t, dtype=dtype, memory_format=memory_format)
        prefer_huge_pages(copy.data_ptr(), copy.nbytes)
        return copy.copy_(t)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else cast(grad, ctx.dtype), None, None


def _takes_huge_pages(t: Tensor, dtype: torch.dtype) -> bool:
    """A traced tensor's size may be symbolic, so that is asked first. copy_ can drop a negation."""
    if needs_dispatcher() or t.numel() * dtype.itemsize < _LARGE_BYTES:
        return False
    return has_cpu_memory(t) and not forward_mode() and not t.is_neg()


def _in_huge_pages(t: Tensor, dtype: torch.dtype, memory_format: torch.memory_format) -> Tensor:
    with torch.set_grad_enabled(records_gradients()):
        return CopyInHugePages.apply(t, dtype, memory_format)  # type: ignore[no-any-return]


def copy_of(t: Tensor, dtype: torch.dtype) -> Tensor:
    """As `t.to(dtype, copy=True)`."""
    if _takes_huge_pages(t, dtype):
        return _in_huge_pages(t, dtype, torch.preserve_format)
    return t.clone() if t.dtype == dtype else t.to(dtype)


def cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    """As `t.to(dtype)`."""
    return t if t.dtype == dtype else copy_of(t, dtype)


def contiguous(t: Tensor) -> Tensor:
    """As `t.contiguous()`."""
    if is_compiling() or t.is_contiguous() or not _takes_huge_pages(t, t.dtype):
        return t.contiguous()
    return _in_huge_pages(t, t.dtype, torch.contiguous_format)
