"""What a plan may know of its tensors, and whether a kernel can read them as they lie."""

from collections.abc import Hashable
from operator import mul
from typing import Any

from torch import Tensor

from .torch_private import REAL_TYPES, owner_of_memory

try:
    from sase_fast._C import dense_signature
except ImportError:  # extension.py says why, to a call that needs it

    def dense_signature(tensors: tuple[object, ...], /) -> bytes | None:
        return None


Signature = bytes | tuple[Hashable, ...]


def _bytes_needed(t: Tensor) -> int:
    """From the start of its storage to its last element."""
    if t.numel() == 0:
        return 0
    strides = t.stride()
    last: int = int(t.storage_offset()) + sum(map(mul, t.shape, strides)) - sum(strides)
    return (last + 1) * t.itemsize


def require_allocated(record: Any) -> None:
    """Sharding and offloading libraries free a tensor's memory and keep the tensor.

    A kernel would crash on it, as do some of torch's own operations.
    """
    for name, given in zip(record._fields, record, strict=True):
        if given is None or (t := owner_of_memory(given)) is None:
            continue
        needed, held = _bytes_needed(t), t.untyped_storage().nbytes()
        if held < needed:
            raise RuntimeError(
                f"{name} has shape {list(t.shape)}, but its data is not allocated: its storage "
                f"holds {held} bytes, expected {needed}. If a sharding or offloading library "
                "freed it, gather it before this call"
            )


def signature(record: Any) -> Signature | None:
    """All that checks, routes and launches may learn from a named tuple of tensors.

    None if a kernel cannot read one of them as it lies, and an error if one has been freed.
    """
    if (dense := dense_signature(record)) is not None:
        return dense
    readable = True
    found: list[Hashable] = []
    for t in record:
        if t is None:
            found.append(None)
        elif type(t) not in REAL_TYPES:
            readable = False
        else:
            try:
                device = t.is_cpu or t.device  # a device object is slow to make and to compare
                found.append((t.shape, t.stride(), t.dtype, device, t.requires_grad))
                whole = t.is_contiguous() and not t.storage_offset()
                storage = t.untyped_storage()
                freed = storage.nbytes() < (t.nbytes if whole else _bytes_needed(t))
                # Autograd's storage-free zeros and functionalize's tensors have no address.
                no_data = not (storage.data_ptr() or t.is_meta or t.numel() == 0)
                if freed or no_data or t.is_neg():  # the dispatcher applies a negation
                    readable = False
            except RuntimeError:  # it is sparse, nested, or inside a torch.func transform
                readable = False
    if not readable:
        require_allocated(record)
    return tuple(found) if readable else None
