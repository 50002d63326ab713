"""What goes into a pooling, what comes out, and their gradients, whichever backend runs it.

The ops' arguments and the C++ kernel's fields have these same names.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.layers import Wrapped
from ..._core.records import by_keywords
from ..._core.torch_private import records_gradients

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
        return records_gradients() and any(t is not None and t.requires_grad for t in self)

    @property
    def r(self) -> int:
        assert self.w2 is not None
        return self.w2.shape[0]

    @property
    def da(self) -> int:
        assert self.w2 is not None
        return self.w2.shape[1]


class Request(NamedTuple):
    """A call's arguments that are not tensors, in the caller's words. It is made on every call."""

    backend: str = "auto"
    activation: str = "tanh"
    precision: str = "auto"
    input_dropout: float = 0.0
    hidden_dropout: float = 0.0
    recompute: bool = False
    attention: bool = False
    penalty: bool = False
    scores: bool = False
    partial: bool = False  # a result that can be merged: with max and sum, and G in P's place
    projected: bool = False  # h is the projection already, as on the split route
    from_module: bool = False  # errors then name its layers
    dm_to_values_only: bool = False  # as in Options, for a partial result
    cast_to: torch.dtype | None = None  # if the inputs have yet to be cast: see casts.py


class Options(NamedTuple):
    """What the kernels and the reference need of a Request. It is made once, with the plan."""

    backend: str  # "cpp", "triton" or "reference"
    relu: bool = False
    input_drop: int = 0  # rates in units of 2^-24
    hidden_drop: int = 0
    auto: bool = False  # the caller named no backend, so PyTorch may stand in for the kernel
    tf32: bool = False  # a kernel's products need only be as accurate as TF32's
    # Backward of M = A.detach() h. Another autograd node has taken dM to A.
    dm_to_values_only: bool = False
    gelu: bool = False  # with neither this nor `relu`, the activation is tanh

    @property
    def activation(self) -> str:
        return "relu" if self.relu else "gelu" if self.gelu else "tanh"


class DropoutSite(IntEnum):
    """Each has its own seed."""

    INPUT = 0
    ACTIVATION = 1
    GATE = 2


class Layers(NamedTuple):
    ws1: Wrapped | None = None
    ws2: Wrapped | None = None
    gate: Wrapped | None = None


NO_LAYERS = Layers()


class OutputFlags(NamedTuple):
    """The outputs besides M."""

    statistics: bool = False  # max and sum
    gram: bool = False
    scores: bool = False
    attention: bool = False
    penalty: bool = False
    hidden: bool = False

    def for_backward(self, hidden: bool) -> "OutputFlags":
        """These, and what backward reads. Without the `hidden` layer it makes that again."""
        return OutputFlags(
            statistics=True,
            gram=self.gram or self.penalty,
            scores=self.scores or self.attention or hidden,
            attention=self.attention,
            penalty=self.penalty,
            hidden=hidden,
        )


M_ALONE = OutputFlags()


class Outputs(NamedTuple):
    """In float32 or wider, but for the attention. With no token, max is −inf and the rest 0."""

    m: Tensor  # [B, r, dv]
    max: Tensor | None = None  # [B, r], not differentiable
    sum: Tensor | None = None  # [B, r]: ℓ = Σ exp(S − max)
    gram: Tensor | None = None  # [B, r, r]: G = A Aᵀ
    scores: Tensor | None = None  # [B, r, n], or [1, r, total] when packed
    attention: Tensor | None = None  # shaped like the scores, in h's dtype
    penalty: Tensor | None = None  # [B]
    hidden: Tensor | None = None  # the activations, for backward, in the backend's own layout

    def only(self, flags: OutputFlags) -> "Outputs":
        return new_outputs(
            m=self.m,
            max=self.max if flags.statistics else None,
            sum=self.sum if flags.statistics else None,
            gram=self.gram if flags.gram else None,
            scores=self.scores if flags.scores else None,
            attention=self.attention if flags.attention else None,
            penalty=self.penalty if flags.penalty else None,
            hidden=self.hidden if flags.hidden else None,
        )


class GradOutputs(NamedTuple):
    """The gradients of the outputs."""

    dm: Tensor  # in float32, or in h's dtype
    dsum: Tensor | None = None
    dgram: Tensor | None = None
    dscores: Tensor | None = None
    dattention: Tensor | None = None  # in float32, or in h's dtype
    dpenalty: Tensor | None = None


class Gradients(NamedTuple):
    """One for each input that can have one. A kernel sums the weights' in float32.

    A backward that stops at S or at A asks for that gradient alone, in float32.
    """

    h: Tensor | None = None
    w1: Tensor | None = None
    w2: Tensor | None = None
    b1: Tensor | None = None
    b2: Tensor | None = None
    gate_weight: Tensor | None = None
    gate_bias: Tensor | None = None
    values: Tensor | None = None
    gate: Tensor | None = None
    scores: Tensor | None = None
    attention: Tensor | None = None  # what M, G and P send to it


DIFFERENTIABLE = tuple(name for name in Gradients._fields if name in Inputs._fields)
new_inputs = by_keywords(Inputs)
new_request = by_keywords(Request)
new_outputs = by_keywords(Outputs)
new_grad_outputs = by_keywords(GradOutputs)
new_gradients = by_keywords(Gradients)
