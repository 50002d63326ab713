"""The caller's ways of marking real tokens, as the op takes them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _torch
from .._op.bounds import CHECKED_BOUNDS, checked_bounds
from .._terms.inputs import Inputs

Bounds = Tensor | Sequence[int]


def as_tensor(name: str, bounds: Bounds) -> Tensor:
    """Lengths and cu_seqlens may come as lists or arrays."""
    if isinstance(bounds, Tensor):
        return bounds
    try:
        if hasattr(bounds, "tolist") and not torch.compiler.is_compiling():
            bounds = bounds.tolist()  # torch refuses a reversed or unsigned numpy array
        empty = isinstance(bounds, Sequence) and len(bounds) == 0
        return torch.tensor(bounds, dtype=torch.int64 if empty else None, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} is {bounds!r:.40}, expected a tensor or list of ints") from None


def _int64(name: str, bounds: Tensor) -> Tensor:
    if bounds.is_floating_point() or bounds.is_complex() or bounds.dtype == torch.bool:
        raise TypeError(f"{name} is {bounds.dtype}, expected integers")
    return bounds.long()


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
        x = x._replace(lengths=_int64("lengths", x.lengths))
    if x.lengths is not None and x.lengths.dim() == 0 and x.h.dim() == 2:
        x = x._replace(lengths=x.lengths[None])
    if x.cu_seqlens is not None and x.cu_seqlens.dtype != torch.int64:
        x = x._replace(cu_seqlens=_int64("cu_seqlens", x.cu_seqlens))
    return x


def _checked(bounds: Tensor, h: Tensor, offsets: bool, direct: bool) -> Tensor:
    # Reading a GPU tensor would stall the stream; there, and in exported graphs, they are clamped.
    if bounds.is_cpu and (direct or not _torch.exporting()):
        check = checked_bounds if direct else CHECKED_BOUNDS.overload
        bounds = check(bounds, h.shape[-2], offsets)
    return bounds if h.is_cpu else bounds.to(h.device, non_blocking=True)


def with_checked_bounds(x: Inputs, direct: bool) -> Inputs:
    """Lengths or cu_seqlens on h's device."""
    if x.lengths is not None:
        return x._replace(lengths=_checked(x.lengths, x.h, offsets=False, direct=direct))
    if x.cu_seqlens is not None:
        return x._replace(cu_seqlens=_checked(x.cu_seqlens, x.h, offsets=True, direct=direct))
    return x


def unpack(packed: PackedSequence) -> tuple[Tensor, Tensor]:
    """Tokens [B, n, d] and their mask, in the caller's order.

    One gather. The backward of pad_packed_sequence copies the whole batch once per distinct length.
    """
    data, sizes = packed.data, packed.batch_sizes
    if data.dim() != 2:
        raise ValueError(f"a PackedSequence holds {list(data.shape)}, expected [tokens, d]")
    ranks = packed.unsorted_indices
    if ranks is None:
        ranks = torch.arange(int(sizes[0]), device=data.device)
    sizes = sizes.to(data.device, non_blocking=True)
    mask = ranks[:, None] < sizes
    # Padding repeats some real token, which the mask then hides.
    rows = (sizes.cumsum(0) - sizes + ranks[:, None]).clamp(max=data.shape[0] - 1)
    return data.index_select(0, rows.flatten()).unflatten(0, rows.shape), mask
