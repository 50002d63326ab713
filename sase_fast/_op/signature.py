"""What a plan depends on, and a bounded store of plans."""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor

from .._terms.inputs import Inputs
from .._torch import REAL_TYPES

Value = TypeVar("Value")
Signature = tuple[Hashable, ...]


def _require_allocated(record: Any, t: Tensor) -> None:
    last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    needed, held = (t.storage_offset() + last + 1) * t.itemsize, t.untyped_storage().nbytes()
    if held < needed:
        name = next(name for name in record._fields if getattr(record, name) is t)
        raise RuntimeError(
            f"{name} has shape {list(t.shape)}, but its data is not allocated: its storage holds "
            f"{held} bytes, expected {needed}. If a sharding or offloading library freed it, "
            "gather it before this call"
        )


def signature(record: Any) -> Signature | None:
    """All that checks, routes and launches may learn from a named tuple of tensors.

    None if a kernel cannot read one of them as it lies. An error if one's memory has been freed,
    since a kernel would crash on it, as do some of torch's own operations.
    """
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
                short = t.untyped_storage().nbytes() < t.nbytes  # freed, or else broadcast
            except RuntimeError:  # it is sparse, nested, or inside a torch.func transform
                readable = False
                continue
            if short:
                _require_allocated(record, t)
            if t.is_neg():  # a view whose sign the dispatcher has yet to apply
                readable = False
    return tuple(found) if readable else None


def any_size(x: Inputs, described: Signature) -> Signature:
    """The part of x's signature that the weights' checks and the route rest on: not B or n."""
    h, of = x.h, Inputs._make(described)
    weights = of.w1, of.w2, of.b1, of.b2, of.gate_weight, of.gate_bias
    return *weights, h.dtype, h.device, h.dim(), h.dim() and h.shape[-1], x.cu_seqlens is None


def require_allocated(*records: Any) -> None:
    for record in records:
        signature(record)


class Store(dict[Hashable, Value], Generic[Value]):
    """Starts afresh when it is full. A plan compiles and measures nothing, and is soon made."""

    MOST = 1024

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= self.MOST:
            self.clear()
        self[key] = value
        return value
