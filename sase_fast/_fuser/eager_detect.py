"""Finding in an eager run whatever looks like a pooling, however Dynamo would cut it up.

That is a softmax which comes at most one product after an activation, and goes into a product.
Other attention has two products there, and a classifier's softmax goes into none.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from .eager_trace import MATRIX_PRODUCTS, Step

ACTIVATIONS = {
    *("tanh", "relu", "sigmoid", "gelu", "silu", "leaky_relu", "elu", "celu", "softplus", "mish"),
    *("hardtanh", "hardswish", "_prelu_kernel", "rrelu_with_noise", "glu"),
}
PRODUCTS = {*MATRIX_PRODUCTS, "convolution"}
SUMS = {"sum", "mean"}
_SUMS_BY_INDEX = {"scatter_add", "index_add", "scatter_reduce", "segment_reduce", "segment_sum_csr"}

PER_CHANNEL = "it is a per-channel softmax, as in ECAPA-TDNN, which is a different operation"
BY_INDEX = "its softmax and sum go by an index, through scatter operations"
UNUSUAL = "its softmax is spelt in a way that is not matched; write it with torch.softmax"


@dataclass(eq=False)
class Detection:
    softmax: Step
    unmatched: str | None  # why no graph's whole pooling will match, if that is plain already
    total: Step | None = None  # the weighted sum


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
    per_channel: bool = False  # the attention was as large as the values that it multiplied


class PoolingDetector:
    def __init__(self, steps: list[Step]) -> None:
        self._candidates: list[Detection] = []
        self._marks: dict[Step | None, _Mark | None] = {}
        for step in steps:
            self._marks[step] = self._next(step, [self._marks.get(s) for s in step.sources])
        self.detections = [found for found in self._candidates if found.total]

    def follows_an_activation(self, step: Step) -> bool:
        """By no more products than a pooling has."""
        return self._marks.get(step) is not None

    def _detected(self, step: Step, unmatched: str | None) -> _Mark:
        self._candidates.append(Detection(step, unmatched))
        return _Mark(_Stage.ATTENTION, self._candidates[-1])

    def _next(self, step: Step, marks: list[_Mark | None]) -> _Mark | None:
        """`marks` has an entry for each tensor that the operation takes."""
        if step.op in ACTIVATIONS:
            return _Mark(_Stage.HIDDEN)
        latest = max(filter(None, marks), key=lambda mark: mark.stage, default=None)
        if latest is None:
            return None
        if latest.detection:
            return self._after_the_attention(step, latest, latest.detection, marks)
        return self._before_the_attention(step, latest.stage, [m and m.stage for m in marks])

    def _after_the_attention(
        self, step: Step, mark: _Mark, found: Detection, marks: list[_Mark | None]
    ) -> _Mark | None:
        sums = step.op in SUMS | _SUMS_BY_INDEX and mark.stage == _Stage.WEIGHTED
        if step.op in PRODUCTS or sums:
            with_itself = step.op in PRODUCTS and all(m and m.detection is found for m in marks)
            if found.total is None and not with_itself:  # which is the penalty's product
                found.total = step
                if step.op in _SUMS_BY_INDEX:
                    found.unmatched = BY_INDEX
                if mark.per_channel:
                    found.unmatched = PER_CHANNEL
            return None
        if step.op == "mul" and len(marks) == 2:
            as_large = step.size > 0 and {*step.sizes, found.softmax.size} == {step.size}
            return _Mark(_Stage.WEIGHTED, found, as_large)
        return mark

    def _before_the_attention(self, step: Step, stage: _Stage, stages: list[Any]) -> _Mark | None:
        op, both = step.op, stages == [_Stage.EXPONENTIALS] * 2
        if op == "_softmax" or (op == "div" and both):
            return self._detected(step, None)
        if (op == "mul" and both) or (op == "exp" and stage == _Stage.LOGARITHMS):
            return self._detected(step, UNUSUAL)
        if op == "div" and stages == [_Stage.UNDIVIDED, _Stage.EXPONENTIALS]:
            self._candidates.append(Detection(step, UNUSUAL, total=step))
            return None
        if op in _LEADS_TO:
            return _Mark(_LEADS_TO[op])
        if stage == _Stage.EXPONENTIALS:
            return _Mark(_Stage.UNDIVIDED if op in PRODUCTS else stage)
        if op in PRODUCTS | SUMS:
            return _Mark(_Stage.SCORES) if stage == _Stage.HIDDEN else None
        return _Mark(stage)
