"""Matching the pooling in a trace, from the weighted sum back to h."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch

from .._core.activations import ACTIVATIONS
from .._core.extension import KERNEL_DTYPES
from . import eager_detect, masks, torch_private
from .aten_trace import AtenTrace, Value
from .axes import (
    PRODUCTS,
    Axis,
    Labeled,
    NoMatch,
    as_product,
    back_through_views,
    flat_axes,
    is_cast,
    new_axes,
    origin,
    view_source,
)
from .normalize import MAX_MASK_FILL
from .softmax import Softmax, read_softmax

NO_VALUES = "the attention does not weight any values"
FUSED_ACTIVATIONS = (*ACTIVATIONS, "sigmoid")


def activation_of(value: Value) -> str:
    """Its op, told apart from an approximation by that name."""
    exact = value.args.get("approximate", "none") == "none"
    return value.op if exact else f"the {value.args['approximate']} approximation of {value.op}"


def weighted_sums(value: Value, multiplied: bool = False) -> Iterator[Value]:
    """The products that a softmax's result, or a view of it, goes into."""
    for user in dict.fromkeys(value.users):
        if user.op in PRODUCTS and (user.op == "sum") == multiplied:
            yield user
        elif view_source(user) is value or is_cast(user):
            yield from weighted_sums(user, multiplied)
        elif user.op == "mul" and not multiplied:
            yield from weighted_sums(user, True)


class Linear(NamedTuple):
    inputs: Labeled
    output: Labeled
    weight: Labeled
    bias: Labeled | None
    summed: list[Axis]
    dtype: torch.dtype


@dataclass
class Match:
    """One pooling. Constructing it raises NoMatch unless the graph computes exactly that."""

    trace: AtenTrace
    softmax: Value
    product: Value
    stages: dict[str, set[Value]] = field(default_factory=dict)  # the values of each formula
    mask: masks.Mask | None = None
    scale: float | None = 1.0  # on the scores, from its temperatures; None if one is no constant
    keep_probability: float = 1.0  # the share of T that survives every dropout

    scorer_alone: ClassVar[str | None] = None  # why nothing after the scorer was matched

    def __post_init__(self) -> None:
        self.stages["masking"] = set()
        second = self._layer(self._after_the_scorer())
        self.w2, self.b2, self._units = second.weight, second.bias, second.summed
        branches = self._branches(second.inputs)
        names = sorted((name for name, _ in branches), key="sigmoid".__eq__)
        if names[0] == "sigmoid" or names[1:] not in ([], ["sigmoid"]):
            raise NoMatch(
                f"the hidden layer is {' times '.join(names)}, not tanh, ReLU or GELU and a gate"
            )
        self.activation = names[0]
        self.first, self.gate = dict(branches)[self.activation], dict(branches).get("sigmoid")
        self.h, self.dtype = self.root(self.first.inputs), self.first.dtype
        self.stages["hidden"] -= self.stages["scores"]
        self._assign_axes()
        self._check_dtypes([second.dtype, *(layer.dtype for _, layer in branches)])

    @property
    def pools_h(self) -> bool:
        """Whether the values are h itself."""

        def roles(labeled: Labeled, features: list[Axis]) -> list[int | Axis]:
            return [features.index(axis) if axis in features else axis for axis in labeled.axes]

        values, h = self.values, self.h
        same = values.value is h.value and roles(values, self.dv) == roles(h, self.d)
        return same and [axis.size for axis in self.dv] == [axis.size for axis in self.d]

    def _after_the_scorer(self) -> Labeled:
        """Matches the sum, the softmax and the mask, and returns the scores."""
        self._stage = "sum"
        self.softmax_form = self._pooling()
        return self._scores()

    def _add_to_stage(self, *values: Value) -> None:
        self.stages.setdefault(self._stage, set()).update(values)

    def _source(self, labeled: Labeled) -> Labeled:
        chain = list(back_through_views(labeled))
        self._add_to_stage(*(link.value for link in chain))
        return chain[-1]

    def root(self, labeled: Labeled) -> Labeled:
        """The earliest form of an operand that is a node of the graph and has the same gradient."""
        found, modes = None, self.trace.modes
        with suppress(NoMatch):  # the operand is then whatever came out of that reshape
            for link in back_through_views(labeled):
                found = link if link.value.node else found
                if (
                    self._must_stay(link.value)
                    or self._is_observed(link.value)
                    or modes[link.value.step][0] != modes[self.product.step][0]
                ):
                    break
        if found is None:
            raise NoMatch("an operand exists only inside another operation")
        return found

    def _is_observed(self, value: Value) -> bool:
        """Itself, or as the base of a view. Then its gradient has to be the true one."""
        is_base = not torch_private.is_view(value.tensor)
        return value.node is not None and self.trace.is_observed(value, or_an_alias=is_base)

    def _must_stay(self, value: Value) -> bool:
        """A cast that the model wrote, or a copy that keeps backward safe from later writes."""
        if value.node is None or value.op != "clone":
            return value.node is not None and is_cast(value)
        return value.name == "clone" or bool(self.trace.writes(value.args["self"]))

    def _pooling(self) -> Softmax:
        """M = A h."""
        result = self.trace.result.get(self.trace.nodes[self.product.step])
        if result is None or origin(result) is not self.product:
            raise NoMatch("the weighted sum is part of a larger operation")
        self.m = Labeled(result, [new_axes(size) for size in result.shape])
        product = as_product(self._source(self.m))
        if product is None or product.bias is not None:
            raise NoMatch("the attention is not used for a plain weighted sum")
        self._add_to_stage(*product.inner)
        weights, values = product.left, product.right
        if origin(weights.value) is not self.softmax:
            weights, values = values, weights
        if origin(values.value) is self.softmax or origin(weights.value) is not self.softmax:
            raise NoMatch(NO_VALUES)
        self._stage, self.values = "attention", self.root(values)
        self.a, self.a_in_sum = self._source(weights), weights  # before and after its views
        found = read_softmax(self.a)
        self._tokens = found.tokens
        scores = {link.value for link in back_through_views(found.scores)}  # the maximum reads them
        self.stages["exponentials"] = set(found.inner) - scores
        if not self._tokens:
            raise NoMatch("the softmax is over an axis of size 1")
        if flat_axes(self._tokens) != flat_axes(product.summed):
            raise NoMatch("the softmax is not over the axis that is summed: over hops, or reshaped")
        return found

    def _scores(self) -> Labeled:
        """A = softmax(S) over the real tokens. Returns S before any mask and temperature."""
        labeled, self._stage = self.softmax_form.scores, "masking"
        if masked := masks.read_mask(list(back_through_views(labeled))[-1]):
            self._source(labeled)
            labeled, self.mask = masked
        if factor := self.softmax_form.factor:
            if self.mask:
                raise NoMatch("it has two masks")
            self.mask = masks.multiplied(factor)

        self._stage = "scores"
        while (chain := list(back_through_views(labeled)))[-1].value.op in ("mul", "div"):
            if chain[-1].value.args.get("rounding_mode"):
                break
            labeled = self._before_temperature(self._source(labeled))
        named = [link for link in chain if link.value.node is not None]
        if not named:
            raise NoMatch(
                "the scores exist only inside another operation; mask them by masked_fill"
            )
        self.s = named[-1]
        self._add_to_stage(*(link.value for link in chain[: chain.index(self.s) + 1]))
        self._stage = "hidden"
        return self.s

    def _over_tokens(self, labeled: Labeled) -> bool:
        return bool(masks.varying(labeled) & set(flat_axes(self._tokens)))

    def _layer(self, labeled: Labeled) -> Linear:
        """x wᵀ + b, where x is the operand that has the tokens."""
        bias, output = None, labeled
        while (product := as_product(labeled := self._source(labeled))) is None:
            value, a = labeled.value, labeled.value.args
            if value.op == "add" and len(value.inputs) == 2 and a["alpha"] == 1 and not bias:
                bias, labeled = sorted(map(labeled.operand, value.inputs), key=self._over_tokens)
                if self._over_tokens(bias):
                    raise NoMatch(
                        "a term is added for each token, "
                        f"and is no mask of {MAX_MASK_FILL:g} or less"
                    )
            else:
                found = value.op or value.name or "an input of the captured graph"
                found = "an in-place write" if value.args.get("earlier") else found
                raise NoMatch(f"found {found} where only a linear layer, and then one mask, may be")
        if bias and product.bias:
            raise NoMatch("two terms are added to a layer's product, where only a bias may be")
        self._add_to_stage(*product.inner)
        weight, inputs = sorted([product.left, product.right], key=self._over_tokens)
        if self._over_tokens(weight):
            raise NoMatch("the softmax runs along a weight's axis: over hops, or reshaped")
        bias = bias or product.bias
        return Linear(
            inputs,
            output,
            self.root(weight),
            bias and self.root(bias),
            product.summed,
            labeled.value.tensor.dtype,
        )

    def _before_temperature(self, labeled: Labeled) -> Labeled:
        value, divides = labeled.value, labeled.value.op == "div"
        scores, by = value.args["self"], value.args["other"]
        if not divides and isinstance(by, Value) and self._over_tokens(labeled.operand(by)):
            scores, by = by, scores
        number = masks.constant(by)
        if number == 0 or (isinstance(by, Value) and self._over_tokens(labeled.operand(by))):
            raise NoMatch("the scores are scaled by 0 or token by token; a mask has to be a fill")
        if number is None or self.scale is None:
            self.scale = None
        else:
            self.scale *= 1 / number if divides else number
        return labeled.operand(scores)

    def _branches(self, labeled: Labeled) -> list[tuple[str, Linear]]:
        """T: activations of linear layers, multiplied together, with dropout anywhere."""
        labeled = self._source(labeled)
        value = labeled.value
        if value.op == "native_dropout" and value.args["train"] is not False:
            if not set(flat_axes(self._tokens + self._units)) <= set(labeled.axes):
                raise NoMatch("one dropout draw is shared")
            self.keep_probability *= 1 - value.args["p"]
            return self._branches(labeled.operand(value.args["input"]))
        if value.op == "mul" and len(value.inputs) == 2:
            return [found for x in value.inputs for found in self._branches(labeled.operand(x))]
        name = activation_of(value)
        if value.op in eager_detect.ACTIVATIONS and name not in FUSED_ACTIVATIONS:
            raise NoMatch(
                f"the scorer's activation is {name.strip('_')}; "
                "to be fused it has to be tanh, ReLU or the exact GELU"
            )
        if name not in FUSED_ACTIVATIONS:
            found = value.op or value.name or "a weight or an input"
            raise NoMatch(f"along the softmax's axis is {found}, where an activation should be")
        return [(value.op, self._layer(labeled.operand(value.args["self"])))]

    def _assign_axes(self) -> None:
        layers = [self.first, *([self.gate] if self.gate else [])]
        if self.gate:  # its own name for d becomes the first layer's
            other = self.root(self.gate.inputs)
            pairs = list(
                zip(flat_axes(self.gate.summed), flat_axes(self.first.summed), strict=False)
            )
            for mine, theirs in pairs:
                mine.factors = (theirs,) if mine.size == theirs.size else ()
            if other.value is not self.h.value or other.axes != self.h.axes:
                raise NoMatch("the gate reads another input")
        self.n, self.da, self.d = map(flat_axes, (self._tokens, self._units, self.first.summed))
        self.r = [axis for axis in self.w2.axes if axis not in self.da]
        self.batch = [axis for axis in self.a.axes if axis not in self.n + self.r]
        self.dv = [axis for axis in self.values.axes if axis not in self.batch + self.n]
        if set(self.r) & set(self.values.axes):
            raise NoMatch("each channel or head has a softmax of its own")

        exact = [
            (self.h, self.batch + self.n + self.d),
            (self.w2, self.r + self.da),
            (self.s, self.batch + self.r + self.n),
            *((layer.weight, self.da + self.d) for layer in layers),
        ]
        if not self.scorer_alone:
            exact += [
                (self.values, self.batch + self.n + self.dv),
                (self.m, self.batch + self.r + self.dv),
            ]
        for labeled, axes in exact:
            if len(labeled.axes) != len(axes) or set(labeled.axes) != set(axes):
                raise NoMatch("the axes do not line up as those of one pooling with shared weights")
        for bias, axes in [(self.b2, self.r), *((layer.bias, self.da) for layer in layers)]:
            if bias and not set(bias.axes) <= set(axes):
                raise NoMatch("a bias differs between sequences")
        if self.mask:
            if not masks.varying(self.mask.tensor) <= set(flat_axes(self.batch + self.n)):
                raise NoMatch("the mask differs between hops")
            self.mask = self.mask._replace(tensor=self.root(self.mask.tensor))

    def _check_dtypes(self, products: list[torch.dtype]) -> None:
        if self.dtype not in KERNEL_DTYPES:
            raise NoMatch(f"no kernel computes in {self.dtype}")
        on_the_way = {value.tensor.dtype for values in self.stages.values() for value in values}
        pooled = self.product.tensor.dtype, self.values.value.tensor.dtype
        if (
            set(products) != {self.dtype}
            or on_the_way - {self.dtype, torch.float32}
            or self.dtype not in pooled
        ):
            raise NoMatch("its steps have different precisions")
