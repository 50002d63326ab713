"""Watching a model run eagerly for whatever looks like a pooling, however Dynamo will cut it up.

That is a softmax which comes at most one product after an activation, and goes into a product.
Other attention has two products there, and a classifier's softmax goes into none.
"""

import traceback
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from . import torch_private
from .axes import PRODUCTS

ACTIVATIONS = {
    *("tanh", "relu", "sigmoid", "gelu", "silu", "leaky_relu", "elu", "celu", "softplus", "mish"),
    *("hardtanh", "hardswish", "_prelu_kernel", "rrelu_with_noise", "glu"),
}
_SUMS = {"sum", "mean"}
_PRODUCTS = {*PRODUCTS, "baddbmm", "dot"} - _SUMS


@dataclass(eq=False)
class Detection:
    stack: traceback.StackSummary  # at the softmax
    usual: bool  # spelt as a softmax, or as exponentials over their sum
    pools: bool = False


class _Stage(IntEnum):
    SCORES = 1
    HIDDEN = 2
    LOGARITHMS = 3  # of the attention
    EXPONENTIALS = 4
    UNDIVIDED = 5  # tokens that are weighted by the exponentials
    ATTENTION = 6
    WEIGHTED = 7  # the attention times something, and not yet summed


_LEADS_TO = {"exp": _Stage.EXPONENTIALS, "_log_softmax": _Stage.LOGARITHMS}
_LEADS_TO |= {"logsumexp": _Stage.LOGARITHMS}


class _Mark(NamedTuple):
    stage: _Stage
    detection: Detection | None = None


class PoolingDetector(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.detections: list[Detection] = []
        self._marks: dict[int, _Mark | None] = {}  # by storage, so that no tensor is kept alive

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_private.is_higher_order_op(func):
            return func(*args, **kwargs)
        if torch_private.is_composite(func):  # these arrive whole in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        marks = [self._marks.get(torch_private.storage_id(t)) for t in _tensors(args, kwargs)]
        result = func(*args, **kwargs)
        mark = self._next(torch_private.name_of(func), marks)
        for t in _tensors(result):
            self._marks[torch_private.storage_id(t)] = mark
        return result

    def _detected(self, usual: bool) -> _Mark:
        self.detections.append(Detection(traceback.extract_stack(), usual))
        return _Mark(_Stage.ATTENTION, self.detections[-1])

    def _next(self, op: str, marks: list[_Mark | None]) -> _Mark | None:
        """`marks` has an entry for each tensor that the operation takes."""
        if op in ACTIVATIONS:
            return _Mark(_Stage.HIDDEN)
        latest = max(filter(None, marks), key=lambda mark: mark.stage, default=None)
        if latest is None:
            return None
        if latest.detection:
            if op in _PRODUCTS or (op in _SUMS and latest.stage == _Stage.WEIGHTED):
                latest.detection.pools = True
                return None
            weighs = op == "mul" and len(marks) == 2
            return latest._replace(stage=_Stage.WEIGHTED) if weighs else latest
        return self._before_the_attention(op, latest.stage, [m and m.stage for m in marks])

    def _before_the_attention(self, op: str, stage: _Stage, stages: list[Any]) -> _Mark | None:
        both = stages == [_Stage.EXPONENTIALS] * 2
        if op == "_softmax" or (op == "div" and both):
            return self._detected(usual=True)
        if (op == "mul" and both) or (op == "exp" and stage == _Stage.LOGARITHMS):
            return self._detected(usual=False)
        if op == "div" and stages == [_Stage.UNDIVIDED, _Stage.EXPONENTIALS]:
            self.detections.append(Detection(traceback.extract_stack(), usual=False, pools=True))
            return None
        if op in _LEADS_TO:
            return _Mark(_LEADS_TO[op])
        if stage == _Stage.EXPONENTIALS:
            return _Mark(_Stage.UNDIVIDED if op in _PRODUCTS else stage)
        if op in _PRODUCTS | _SUMS:
            return _Mark(_Stage.SCORES) if stage == _Stage.HIDDEN else None
        return _Mark(stage)


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(trees) if isinstance(leaf, Tensor)]
