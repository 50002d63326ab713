"""What comes out of a pooling, and the gradients that pass back through it."""

from typing import NamedTuple

from torch import Tensor

from .inputs import Inputs, by_keywords


class Wanted(NamedTuple):
    """The outputs besides M."""

    statistics: bool = False  # max and sum
    gram: bool = False
    scores: bool = False
    attention: bool = False
    penalty: bool = False
    hidden: bool = False

    def for_backward(self, hidden: bool) -> "Wanted":
        """These, and what backward reads. Without the `hidden` layer it makes that again."""
        return Wanted(
            statistics=True,
            gram=self.gram or self.penalty,
            scores=self.scores or self.attention or hidden,
            attention=self.attention,
            penalty=self.penalty,
            hidden=hidden,
        )


M_ALONE = Wanted()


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

    def only(self, wanted: Wanted) -> "Outputs":
        return new_outputs(
            m=self.m,
            max=self.max if wanted.statistics else None,
            sum=self.sum if wanted.statistics else None,
            gram=self.gram if wanted.gram else None,
            scores=self.scores if wanted.scores else None,
            attention=self.attention if wanted.attention else None,
            penalty=self.penalty if wanted.penalty else None,
            hidden=self.hidden if wanted.hidden else None,
        )


class Arriving(NamedTuple):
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
new_outputs = by_keywords(Outputs)
new_arriving = by_keywords(Arriving)
new_gradients = by_keywords(Gradients)
