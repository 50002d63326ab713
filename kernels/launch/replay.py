"""A call's workspaces and launches, recorded once and replayed for the same signature."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import maths

INTERPRETED = bool(maths.INTERPRETED)  # asking a constexpr takes a Python call
_ALIGNMENT = 512  # as torch's own on a GPU

Getter = Callable[[Sequence[Any]], Any]


class StreamArg(int):
    """Marks the stream among a launch's arguments, as a later call may have another."""


class Recording(NamedTuple):
    """It holds no tensor. A launch takes from: given tensors, workspaces, stream, constants."""

    present: Getter  # the tensors among the fields of a call's records
    size: int  # of the one buffer that holds every workspace, in bytes
    workspaces: list[tuple[int, torch.dtype]]  # each one's start
    constants: list[Any]
    launches: list[tuple[Callable[..., Any], Getter]]

    def replay(self, fields: Sequence[Any], stream: int) -> bool:
        """False, with nothing launched, if a tensor is not aligned as the binaries assume."""
        given = self.present(fields)
        values: list[Any] = [*map(Tensor.data_ptr, given)]
        if math.gcd(*values) % 16:
            return False
        like = given[0]
        if INTERPRETED:  # it cannot take addresses
            buffer = like.new_empty(self.size, dtype=torch.uint8)
            values = [*given, *(buffer[start:].view(dtype) for start, dtype in self.workspaces)]
        elif self.size:  # torch would take a third longer over this if it were given a dtype
            buffer = like.new_empty_strided((self.size // like.itemsize,), (1,))
            address = buffer.data_ptr()
            for start, _ in self.workspaces:
                values.append(address + start)
        values.append(stream)
        values += self.constants
        for run, get in self.launches:
            run(*get(values))
        return True


class Recorder:
    def __init__(self) -> None:
        self.workspaces: list[Tensor] = []
        self.launches: list[tuple[Callable[..., Any], Sequence[Any]]] = []
        self.only_kernels = True

    def finish(self, fields: Sequence[Any]) -> Recording | None:
        """None if torch did some of the work, such as a copy, or if two tensors look alike."""
        present = itemgetter(*(place for place, t in enumerate(fields) if t is not None))
        tensors = [*present(fields), *self.workspaces]
        place_of = {t.data_ptr(): place for place, t in enumerate(tensors)}
        if len(place_of) < len(tensors) or not self.only_kernels:
            return None
        size, workspaces = 0, []
        for t in self.workspaces:
            workspaces.append((size, t.dtype))
            size += (t.nbytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        recording = Recording(present, size, workspaces, constants=[], launches=[])
        for run, arguments in self.launches:
            places = []
            for value in arguments:
                if isinstance(value, StreamArg):
                    places.append(len(tensors))
                elif not isinstance(value, Tensor):
                    recording.constants.append(value)
                    places.append(len(tensors) + len(recording.constants))
                elif value.data_ptr() in place_of:
                    places.append(place_of[value.data_ptr()])
                else:
                    return None
            recording.launches.append((run, itemgetter(*places)))
        return recording
