"""A pooling's mask, lengths or cu_seqlens, as the kernels take them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._core.padding import as_int64, checked_on_device, is_jagged, jagged_as_packed
from .types import Inputs

_BOUNDS = Inputs._fields.index("lengths"), Inputs._fields.index("cu_seqlens")
PADDING_FIELDS = (Inputs._fields.index("mask"), *_BOUNDS, Inputs._fields.index("shift"))


def with_op_dtypes(x: Inputs) -> Inputs:
    """A mask as bool, and lengths or cu_seqlens as int64."""
    if x.mask is not None and x.mask.dtype != torch.bool:
        if x.mask.is_floating_point() or x.mask.is_complex():
            raise TypeError(
                f"mask is {x.mask.dtype}, expected bool or integer. Pass `mask != 0` if 1 marks a "
                "real token, or `mask == 0` if the mask is additive"
            )
        x = x._replace(mask=x.mask != 0)
    if x.lengths is not None and x.lengths.dtype != torch.int64:
        x = x._replace(lengths=as_int64("lengths", x.lengths))
    if x.lengths is not None and x.lengths.dim() == 0 and x.h.dim() == 2:
        x = x._replace(lengths=x.lengths[None])
    if x.cu_seqlens is not None and x.cu_seqlens.dtype != torch.int64:
        x = x._replace(cu_seqlens=as_int64("cu_seqlens", x.cu_seqlens))
    return x


def with_checked_bounds(x: Inputs, direct: bool) -> Inputs:
    """Lengths or cu_seqlens on h's device."""
    if x.lengths is not None:
        return x._replace(
            lengths=checked_on_device(x.lengths, x.h.shape[-2], x.h, offsets=False, direct=direct)
        )
    if x.cu_seqlens is not None:
        return x._replace(
            cu_seqlens=checked_on_device(
                x.cu_seqlens, x.h.shape[-2], x.h, offsets=True, direct=direct
            )
        )
    return x


def shared_with_caller(x: Inputs) -> list[int]:
    """The places in `x` to copy for backward. The caller may refill such a tensor, or have made it
    in inference mode. Bounds that came on the CPU were copied to be checked."""
    places = []
    for place in PADDING_FIELDS:
        t = x[place]
        if t is not None and not (place in _BOUNDS and t.is_cpu):
            places.append(place)
    return places


def with_copies(
    x: Inputs,
    places: Sequence[int] = PADDING_FIELDS,
    copy: Callable[[Tensor], Tensor] = torch.clone,
) -> Inputs:
    tensors = list(x)
    for place in places:
        if (t := tensors[place]) is not None:
            tensors[place] = copy(t)
    return Inputs(*tensors)  # type: ignore[arg-type]


def flattened(x: Inputs, trim: bool) -> Inputs:
    """For a jagged h. Nothing is copied unless it has holes."""
    if x.padded:
        raise ValueError("h is a jagged tensor, expected no mask, lengths or cu_seqlens")
    h, cu_seqlens = jagged_as_packed("h", x.h, trim)
    if x.values is None:
        return x._replace(h=h, cu_seqlens=cu_seqlens)
    if not is_jagged(x.values):
        raise TypeError("values is not a jagged tensor, expected one, since h is")
    values, own = jagged_as_packed("values", x.values, trim)
    alike = x.values.shape[1] == x.h.shape[1]  # they share their offsets, which need not be read
    if not alike and not torch.equal(own, cu_seqlens):
        raise ValueError("values is jagged with other lengths, expected those of h")
    return x._replace(h=h, values=values, cu_seqlens=cu_seqlens)
