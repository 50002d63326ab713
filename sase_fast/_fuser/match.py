"""Reading the five formulas off the tape, from the weighted sum back to h."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .._ops.pool.types import KERNEL_DTYPES
from . import _torch, masks, sightings
from .axes import (
    PRODUCTS,
    Axis,
    Miss,
    Seen,
    as_product,
    back_through_views,
    fresh,
    is_cast,
    leaves,
    origin,
    view_source,
)
from .softmax import Softmax, read_softmax
from .tape import Tape, Value

NO_VALUES = "the attention does not weight any values"
_FUSED_ACTIVATIONS = ("tanh", "relu", "sigmoid")


def weighted_sums(value: Value, multiplied: bool = False) -> Iterator[Value]:
    """The products that a softmax's result, or a view of it, goes into."""
    for user in dict.fromkeys(value.users):
        if user.op in PRODUCTS and (user.op == "sum") == multiplied:
            yield user
        elif view_source(user) is value or is_cast(user):
            yield from weighted_sums(user, multiplied)
        elif user.op == "mul" and not multiplied:
            yield from weighted_sums(user, True)


class Layer(NamedTuple):
    inputs: Seen
    output: Seen
    weight: Seen
    bias: Seen | None
    summed: list[Axis]
    dtype: torch.dtype


@dataclass
class Match:
    """One pooling. Constructing it raises Miss unless the graph computes exactly that."""

    tape: Tape
    softmax: Value
    product: Value
    stages: dict[str, set[Value]] = field(default_factory=dict)  # what is computed on the way
    mask: masks.Mask | None = None
    scale: float | None = 1.0  # on the scores, from its temperatures; None if one is no constant
    split: bool = False  # the model keeps its projection, as it uses that elsewhere too
    keep: float = 1.0  # the share of T that survives every dropout

    def __post_init__(self) -> None:
        self._stage = "sum"
        self.stages["masking"] = set()
        self.found = self._pooling()
        second = self._layer(self._scores())
        self.w2, self.b2, self._units = second.weight, second.bias, second.summed
        branches = self._branches(second.inputs)
        names = sorted(name for name, _ in branches)
        if names not in (["tanh"], ["relu"], ["sigmoid", "tanh"], ["relu", "sigmoid"]):
            raise Miss(f"the hidden layer is {' times '.join(names)}, not tanh or ReLU and a gate")
        self.gate = dict(branches).get("sigmoid")
        self.relu = "relu" in names
        self.first = dict(branches)["relu" if self.relu else "tanh"]
        self.h, self.dtype = self.root(self.first.inputs), self.first.dtype
        self.stages["hidden"] -= self.stages["scores"]
        self._assign_axes()
        self._check_dtypes([second.dtype, *(layer.dtype for _, layer in branches)])

    def _take(self, *values: Value) -> None:
        self.stages.setdefault(self._stage, set()).update(values)

    def _source(self, seen: Seen) -> Seen:
        chain = list(back_through_views(seen))
        self._take(*(link.value for link in chain))
        return chain[-1]

    def root(self, seen: Seen) -> Seen:
        """The earliest form of an operand that is a node of the graph and has the same gradient."""
        found, modes = None, self.tape.modes
        with suppress(Miss):  # the operand is then whatever came out of that reshape
            for link in back_through_views(seen):
                found = link if link.value.node else found
                if (
                    self._has_to_stay(link.value)
                    or self._is_seen(link.value)
                    or modes[link.value.step][0] != modes[self.product.step][0]
                ):
                    break
        if found is None:
            raise Miss("an operand exists only inside another operation")
        return found

    def _is_seen(self, value: Value) -> bool:
        """Itself, or as the base of a view. Then its gradient has to be the true one."""
        is_base = not _torch.is_view(value.tensor)
        return value.node is not None and self.tape.is_seen(value, or_an_alias=is_base)

    def _has_to_stay(self, value: Value) -> bool:
        """A cast that the model wrote, or a copy that keeps backward safe from later writes."""
        if value.node is None or value.op != "clone":
            return value.node is not None and is_cast(value)
        return value.name == "clone" or bool(self.tape.writes(value.args["self"]))

    def _pooling(self) -> Softmax:
        """M = A h."""
        result = self.tape.result.get(self.tape.nodes[self.product.step])
        if result is None or origin(result) is not self.product:
            raise Miss("the weighted sum is part of a larger operation")
        self.m = Seen(result, [fresh(size) for size in result.shape])
        product = as_product(self._source(self.m))
        if product is None or product.bias is not None:
            raise Miss("the attention is not used for a plain weighted sum")
        self._take(*product.inner)
        weights, values = product.left, product.right
        if origin(weights.value) is not self.softmax:
            weights, values = values, weights
        if origin(values.value) is self.softmax or origin(weights.value) is not self.softmax:
            raise Miss(NO_VALUES)
        self._stage, self.values = "attention", self.root(values)
        self.a = self._source(weights)
        found = read_softmax(self.a)
        self._tokens = found.tokens
        self.stages["exponentials"] = set(found.inner)
        if not self._tokens:
            raise Miss("the softmax is over an axis of size 1")
        if leaves(self._tokens) != leaves(product.summed):
            raise Miss("the softmax is not over the axis that is summed: over hops, or reshaped")
        return found

    def _scores(self) -> Seen:
        """A = softmax(S) over the real tokens. Returns S before any mask and temperature."""
        seen, self._stage = self.found.scores, "masking"
        if split := masks.split(list(back_through_views(seen))[-1]):
            self._source(seen)
            seen, self.mask = split
        if self.found.factor and self.mask:
            raise Miss("it has two masks")
        self.mask = masks.multiplied(self.found.factor) if self.found.factor else self.mask

        self._stage = "scores"
        while (chain := list(back_through_views(seen)))[-1].value.op in ("mul", "div"):
            if chain[-1].value.args.get("rounding_mode"):
                break
            seen = self._before_temperature(self._source(seen))
        named = [link for link in chain if link.value.node is not None]
        if not named:
            raise Miss("the scores exist only inside another operation; mask them by masked_fill")
        self.s = named[-1]
        self._take(*(link.value for link in chain[: chain.index(self.s) + 1]))
        self._stage = "hidden"
        return self.s

    def _over_tokens(self, seen: Seen) -> bool:
        return bool(masks.varying(seen) & set(leaves(self._tokens)))

    def _layer(self, seen: Seen) -> Layer:
        """x wᵀ + b, where x is the operand that has the tokens."""
        bias, output = None, seen
        while (product := as_product(seen := self._source(seen))) is None:
            value, a = seen.value, seen.value.args
            if value.op == "add" and len(value.inputs) == 2 and a["alpha"] == 1 and not bias:
                bias, seen = sorted(map(seen.operand, value.inputs), key=self._over_tokens)
                if self._over_tokens(bias):
                    raise Miss(
                        f"a term is added for each token, and is no mask of {masks.MASKS:g} or less"
                    )
            else:
                found = value.op or value.name or "an input of the captured graph"
                found = "an in-place write" if value.args.get("earlier") else found
                raise Miss(f"found {found} where only a linear layer, and then one mask, may be")
        if bias and product.bias:
            raise Miss("a layer has two biases")
        self._take(*product.inner)
        weight, inputs = sorted([product.left, product.right], key=self._over_tokens)
        if self._over_tokens(weight):
            raise Miss("the softmax runs along a weight's axis: over hops, or reshaped")
        bias = bias or product.bias
        return Layer(
            inputs,
            output,
            self.root(weight),
            bias and self.root(bias),
            product.summed,
            seen.value.tensor.dtype,
        )

    def _before_temperature(self, seen: Seen) -> Seen:
        value, divides = seen.value, seen.value.op == "div"
        scores, by = value.args["self"], value.args["other"]
        if not divides and isinstance(by, Value) and self._over_tokens(seen.operand(by)):
            scores, by = by, scores
        number = masks.constant(by)
        if number == 0 or (isinstance(by, Value) and self._over_tokens(seen.operand(by))):
            raise Miss("the scores are scaled by 0 or token by token; a mask has to be a fill")
        if number is None or self.scale is None:
            self.scale = None
        else:
            self.scale *= 1 / number if divides else number
        return seen.operand(scores)

    def _branches(self, seen: Seen) -> list[tuple[str, Layer]]:
        """T: activations of linear layers, multiplied together, with dropout anywhere."""
        seen = self._source(seen)
        value = seen.value
        if value.op == "native_dropout" and value.args["train"] is not False:
            if not set(leaves(self._tokens + self._units)) <= set(seen.axes):
                raise Miss("one dropout draw is shared")
            self.keep *= 1 - value.args["p"]
            return self._branches(seen.operand(value.args["input"]))
        if value.op == "mul" and len(value.inputs) == 2:
            return [found for x in value.inputs for found in self._branches(seen.operand(x))]
        if value.op in sightings.ACTIVATIONS and value.op not in _FUSED_ACTIVATIONS:
            name = value.op.strip("_")
            raise Miss(f"the scorer's activation is {name}; to be fused it has to be tanh or ReLU")
        if value.op not in _FUSED_ACTIVATIONS:
            found = value.op or value.name or "a weight or an input"
            raise Miss(f"along the softmax's axis is {found}, where tanh or ReLU should be")
        return [(value.op, self._layer(seen.operand(value.args["self"])))]

    def _assign_axes(self) -> None:
        layers = [self.first, *([self.gate] if self.gate else [])]
        if self.gate:  # its own name for d becomes the first layer's
            other = self.root(self.gate.inputs)
            pairs = list(zip(leaves(self.gate.summed), leaves(self.first.summed), strict=False))
            for mine, theirs in pairs:
                mine.halves = (theirs,) if mine.size == theirs.size else ()
            if other.value is not self.h.value or other.axes != self.h.axes:
                raise Miss("the gate reads another input")
        self.n, self.da, self.d = map(leaves, (self._tokens, self._units, self.first.summed))
        self.r = [axis for axis in self.w2.axes if axis not in self.da]
        self.batch = [axis for axis in self.a.axes if axis not in self.n + self.r]
        self.dv = [axis for axis in self.values.axes if axis not in self.batch + self.n]
        if set(self.r) & set(self.values.axes):
            raise Miss("each channel or head has a softmax of its own")

        exact = [
            (self.h, self.batch + self.n + self.d),
            (self.w2, self.r + self.da),
            (self.s, self.batch + self.r + self.n),
            (self.values, self.batch + self.n + self.dv),
            (self.m, self.batch + self.r + self.dv),
            *((layer.weight, self.da + self.d) for layer in layers),
        ]
        for seen, axes in exact:
            if len(seen.axes) != len(axes) or set(seen.axes) != set(axes):
                raise Miss("the axes do not line up as those of one pooling with shared weights")
        for bias, axes in [(self.b2, self.r), *((layer.bias, self.da) for layer in layers)]:
            if bias and not set(bias.axes) <= set(axes):
                raise Miss("a bias differs between sequences")
        if self.mask:
            if not masks.varying(self.mask.tensor) <= set(leaves(self.batch + self.n)):
                raise Miss("the mask differs between hops")
            self.mask = self.mask._replace(tensor=self.root(self.mask.tensor))

    def _check_dtypes(self, products: list[torch.dtype]) -> None:
        if self.dtype not in KERNEL_DTYPES:
            raise Miss(f"no kernel computes in {self.dtype}")
        on_the_way = {value.tensor.dtype for values in self.stages.values() for value in values}
        pooled = self.product.tensor.dtype, self.values.value.tensor.dtype
        if (
            set(products) != {self.dtype}
            or on_the_way - {self.dtype, torch.float32}
            or self.dtype not in pooled
        ):
            raise Miss("its steps have different precisions")
