"""Looking into a call's arguments, which may be containers or objects of any kind."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch import Tensor, nn

_DEPTH = 5  # reaches the tensors of a PyG batch that is passed by keyword
_SCALARS = {type(None), bool, int, float, str}
_WIDTH = 32  # an argument may hold a vocabulary


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, (Tensor, nn.Module, type)):
        return ()
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()


def input_size(args: Iterable[Any], depth: int = _DEPTH) -> int:
    """About how many numbers its tensors hold. A tracer's stand-ins count for nothing."""
    size = 0
    for value in args:
        if type(value) is Tensor:
            size += value.numel()
        elif depth and type(value) is list:
            size += len(value) * input_size(value[:1], depth - 1)
        elif depth and type(value) not in _SCALARS:
            size += input_size(islice(_contents(value), _WIDTH), depth - 1)
    return size


def all_within(args: Iterable[Any], depth: int = _DEPTH) -> Iterator[Any]:
    """The arguments, and what they hold."""
    for value in args:
        yield value
        if depth:
            yield from all_within(islice(_contents(value), _WIDTH), depth - 1)
