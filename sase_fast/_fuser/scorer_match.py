"""Matching a scorer by itself, where its softmax or its sum is out of sight."""

from collections.abc import Iterator

from .aten_trace import AtenTrace, Value
from .axes import (
    PRODUCTS,
    Labeled,
    NoMatch,
    as_product,
    flat_axes,
    new_axes,
    origin,
)
from .match import FUSED_ACTIVATIONS, Match

OUT_OF_SIGHT = "its softmax or its sum is not in the same graph, or is not matched"


def _is_hidden(value: Value) -> bool:
    source = origin(value)
    if source.op in ("mul", "native_dropout"):
        return any(map(_is_hidden, source.inputs))
    return source.op in FUSED_ACTIVATIONS


def second_layers(trace: AtenTrace) -> Iterator[Value]:
    """The products that take an activation."""
    return (v for v in trace.values if v.op in PRODUCTS and any(map(_is_hidden, v.inputs)))


class ScorerMatch(Match):
    """`product` is the second layer's. Its result stands in for the softmax, A and M."""

    scorer_alone = OUT_OF_SIGHT

    def _after_the_scorer(self) -> Labeled:
        result = self.trace.result.get(self.trace.nodes[self.product.step])
        if result is None or origin(result) is not self.product:
            raise NoMatch("the second layer is part of a larger operation")
        self.s = self.a = self.m = Labeled(result, [new_axes(size) for size in result.shape])
        self.stages["scores"], self._stage = {result}, "hidden"
        if (product := as_product(self._source(self.s))) is None:
            raise NoMatch("the second layer is no plain product")
        hidden = product.left if _is_hidden(product.left.value) else product.right
        self._tokens = [axis for axis in hidden.axes if axis not in flat_axes(product.summed)]
        if not self._tokens:
            raise NoMatch("it has one token")
        return self.s

    def _assign_axes(self) -> None:
        """Any cut into sequences will do. Tokens that lie in one piece make one."""
        self.values = self.h
        tokens = [axis for axis in self.h.axes if axis in flat_axes(self._tokens)]
        in_one_piece = self.h.axes[: len(tokens)] == tokens and self.h.value.tensor.is_contiguous()
        self._tokens = tokens if in_one_piece else tokens[-1:]
        super()._assign_axes()
