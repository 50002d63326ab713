"""Watching a model run eagerly for whatever looks like a pooling, however Dynamo will cut it up.

That is a softmax which comes at most one product after an activation, and goes into a product.
Other attention has two products there, and a classifier's softmax goes into none.
"""

import traceback
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from . import _torch
from .axes import PRODUCTS

ACTIVATIONS = {
    *("tanh", "relu", "sigmoid", "gelu", "silu", "leaky_relu", "elu", "celu", "softplus", "mish"),
    *("hardtanh", "hardswish", "_prelu_kernel", "rrelu_with_noise", "glu"),
}
_PRODUCTS = {*PRODUCTS, "baddbmm", "dot", "mean"}


@dataclass(eq=False)
class Sighting:
    stack: traceback.StackSummary  # at the softmax
    pools: bool = False


class _Stage(IntEnum):
    SCORES = 1
    HIDDEN = 2
    EXPONENTIALS = 3
    ATTENTION = 4


class _Mark(NamedTuple):
    stage: _Stage
    sighting: Sighting | None = None


class Watcher(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sightings: list[Sighting] = []
        self._marks: dict[int, _Mark | None] = {}  # by storage, so that no tensor is kept alive

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _torch.is_composite(func):  # these arrive whole in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        marks = [self._marks.get(_torch.storage_id(t)) for t in _tensors(args, kwargs)]
        result = func(*args, **kwargs)
        mark = self._next(_torch.name_of(func), [mark for mark in marks if mark])
        for t in _tensors(result):
            self._marks[_torch.storage_id(t)] = mark
        return result

    def _next(self, op: str, marks: list[_Mark]) -> _Mark | None:
        latest = max(marks, key=lambda mark: mark.stage, default=None)
        if latest and latest.sighting and op in _PRODUCTS:
            latest.sighting.pools = True
            return None
        if op in ACTIVATIONS:
            return _Mark(_Stage.HIDDEN)
        if latest is None or latest.sighting:
            return latest
        normalises = op == "div" and [mark.stage for mark in marks] == [_Stage.EXPONENTIALS] * 2
        if op == "_softmax" or normalises:
            self.sightings.append(Sighting(traceback.extract_stack()))
            return _Mark(_Stage.ATTENTION, self.sightings[-1])
        if op == "exp":
            return _Mark(_Stage.EXPONENTIALS)
        if op in _PRODUCTS and not (op == "sum" and latest.stage == _Stage.EXPONENTIALS):
            return _Mark(_Stage.SCORES) if latest.stage == _Stage.HIDDEN else None
        return latest


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(trees) if isinstance(leaf, Tensor)]
