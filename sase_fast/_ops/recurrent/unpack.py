"""A faster `pad_packed_sequence` for the PackedSequences that our layers return in training.

torch's backward copies the whole padded batch once for each distinct length, which takes longer
than the layer. It hands `batch_sizes` to an operation, so a subclass of that tensor can take over.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private

_MIN_ENDED = 3  # sequences that end before the longest. With fewer, torch's is as fast.


@torch_private.uncompiled
def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    """One scatter, whose backward is one gather."""
    batch_sizes = plain(batch_sizes)
    real = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]  # [n, B]
    shape = max(total_length, len(real)), real.shape[1], *data.shape[1:]
    padded = data.new_full(shape, padding_value)
    places = real.nonzero().to(data.device)
    if len(places) != len(data):
        raise RuntimeError(f"data has {len(data)} tokens, and its batch_sizes {len(places)}")
    padded.index_put_(places.unbind(1), data)
    return padded.transpose(0, 1) if batch_first else padded, real.sum(0)


class BatchSizes(Tensor):
    """To every other function it is a plain tensor, and so are its copies and pickles."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_private.pad_packed and not kwargs:
            return _pad(*args)
        return _as_plain(func, args, kwargs or {})


@torch_private.uncompiled
def _as_plain(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})


def plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.as_subclass(Tensor) if type(value) is BatchSizes else value


def for_unpacking(batch_sizes: Tensor, data: Tensor) -> Tensor:
    gains = data.requires_grad and int(batch_sizes[0]) - int(batch_sizes[-1]) >= _MIN_ENDED
    return batch_sizes.as_subclass(BatchSizes) if gains and type(data) is Tensor else batch_sizes
