"""A call's workspaces and launches, worked out once and played again for the same signature."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import maths

_INTERPRETED = bool(maths.INTERPRETED)
_ALIGNMENT = 512  # as torch's own on a GPU

Runner = Callable[[int | None, Sequence[Any]], Any]  # a binary and grid; takes stream, arguments


class Tape(NamedTuple):
    """It holds no tensor. A launch picks from: the given tensors, the workspaces, the numbers."""

    size: int  # of the one buffer that holds every workspace, in bytes
    workspaces: list[tuple[int, torch.dtype]]  # each one's start
    numbers: list[Any]
    launches: list[tuple[Runner, Callable[[list[Any]], Any]]]

    def play(self, given: list[Tensor], stream: int | None) -> bool:
        """False, with nothing started, if a tensor is not aligned as the binaries assume."""
        values: list[Any] = [t.data_ptr() for t in given]
        if functools.reduce(or_, values) % 16:
            return False
        if _INTERPRETED:  # it cannot take addresses
            buffer = given[0].new_empty(self.size, dtype=torch.uint8)
            values = given + [buffer[start:].view(dtype) for start, dtype in self.workspaces]
        elif self.size:
            buffer = given[0].new_empty_strided((self.size,), (1,), dtype=torch.uint8)
            address = buffer.data_ptr()
            values += [address + start for start, _ in self.workspaces]
        values += self.numbers
        for runner, pick in self.launches:
            runner(stream, pick(values))
        return True


class Recorder:
    def __init__(self) -> None:
        self.workspaces: list[Tensor] = []
        self.launches: list[tuple[Runner, Sequence[Any]]] = []
        self.only_kernels = True

    def tape(self, given: list[Tensor]) -> Tape | None:
        """None if torch did some of the work, such as a copy, or if two tensors look alike."""
        tensors = [*given, *self.workspaces]
        place_of = {t.data_ptr(): place for place, t in enumerate(tensors)}
        if len(place_of) < len(tensors) or not self.only_kernels:
            return None
        size, workspaces = 0, []
        for t in self.workspaces:
            workspaces.append((size, t.dtype))
            size += (t.nbytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        tape = Tape(size, workspaces, numbers=[], launches=[])
        for runner, arguments in self.launches:
            places = []
            for value in arguments:
                if not isinstance(value, Tensor):
                    places.append(len(tensors) + len(tape.numbers))
                    tape.numbers.append(value)
                elif value.data_ptr() in place_of:
                    places.append(place_of[value.data_ptr()])
                else:
                    return None
            tape.launches.append((runner, itemgetter(*places)))
        return tape
