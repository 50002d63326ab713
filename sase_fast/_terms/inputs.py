"""What goes into a pooling, whichever backend runs it.

The op's arguments and the C++ kernel's fields (csrc/terms/fields.h) have these same names.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

Record = TypeVar("Record", bound=type)

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PRECISIONS = ("auto", "tf32")
WEIGHTS = ("w1", "w2", "b1", "b2", "gate_weight", "gate_bias")


class Inputs(NamedTuple):
    """On the split route h is the projection `h w1ᵀ + b1`, and the tokens are the values."""

    h: Tensor  # [B, n, d], or [1, total, d] when packed
    w1: Tensor | None = None  # [da, d]; a weight is absent when its layer is called instead
    w2: Tensor | None = None  # [r, da]
    b1: Tensor | None = None
    b2: Tensor | None = None
    gate_weight: Tensor | None = None  # shaped like w1 and b1
    gate_bias: Tensor | None = None
    values: Tensor | None = None  # h's shape, with dv for d
    gate: Tensor | None = None  # [B, n, da]: the gate's projection, on the split route
    mask: Tensor | None = None  # [B, n] bool
    lengths: Tensor | None = None  # [B] int64
    cu_seqlens: Tensor | None = None  # [B + 1] int64
    seeds: Tensor | None = None  # [3] int64, when there is dropout
    shift: Tensor | None = None  # [B, n]: a model's additive mask; scores are rounded to its dtype

    @property
    def pooled(self) -> Tensor:
        return self.h if self.values is None else self.values

    @property
    def sequences(self) -> int:
        return self.h.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def gated(self) -> bool:
        return self.gate_weight is not None or self.gate is not None

    @property
    def padded(self) -> bool:
        return self.mask is not None or self.lengths is not None or self.cu_seqlens is not None

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in self)

    @property
    def r(self) -> int:
        assert self.w2 is not None
        return self.w2.shape[0]

    @property
    def da(self) -> int:
        assert self.w2 is not None
        return self.w2.shape[1]


class Options(NamedTuple):
    backend: str  # "cpp", "triton" or "reference"
    relu: bool = False
    input_drop: int = 0  # rates in units of 2^-24
    hidden_drop: int = 0
    auto: bool = False  # the caller named no backend, so PyTorch may stand in for the kernel
    tf32: bool = False  # a kernel's products need only be as accurate as TF32's
    detached: bool = False  # M = A.detach() h: backward takes dM to the values, and not to A


class Wrapped(NamedTuple):
    """A layer that does more than its weight and bias tell, and so has to be called."""

    call: Callable[[Tensor], Tensor]
    cause: str  # such as "ws1 has a hook"


class Layers(NamedTuple):
    ws1: Wrapped | None = None
    ws2: Wrapped | None = None
    gate: Wrapped | None = None


NO_LAYERS = Layers()


def by_keywords(record: Record) -> Record:
    """A named tuple's constructor that takes its keywords in half the time of calling the class."""
    return cast(Record, partial(record.__new__, record))


new_inputs = by_keywords(Inputs)
