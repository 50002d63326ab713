"""Reading a softmax: torch's own, or exp(s) · mask / (its sum + a floor) written by hand."""

from typing import NamedTuple

from . import masks
from .aten_trace import Value
from .axes import Axis, Labeled, NoMatch, back_through_views, before_sum, flat_axes, origin

_FORM = "a hand-written softmax is fused only as e / (e.sum() + a constant), for e = exp(s) * mask"


class Softmax(NamedTuple):
    scores: Labeled
    tokens: list[Axis]
    inner: tuple[Value, ...] = ()  # the steps of a hand-written one
    factor: Labeled | None = None  # what its exponentials are multiplied by
    stable: bool = True  # it cannot overflow or underflow, and its sum is 1
    shifted: bool = False  # a maximum is subtracted by hand


def is_candidate(value: Value) -> bool:
    if value.op != "div" or len(value.inputs) != 2:
        return value.op == "_softmax"
    terms, total = map(origin, value.inputs)
    return total.depends_on({"exp"}, 12) and (terms.op == "exp" or terms.depends_on({"exp"}, 8))


def read_softmax(a: Labeled) -> Softmax:
    if a.value.op == "_softmax":
        tokens = a.layout[a.value.args["dim"]] if a.layout else []
        return Softmax(a.operand(a.value.args["self"]), tokens)
    return _Handwritten().read(a)


class _Handwritten:
    def __init__(self) -> None:
        self.inner: list[Value] = []

    def _source(self, labeled: Labeled) -> Labeled:
        chain = list(back_through_views(labeled))
        self.inner += [link.value for link in chain]
        return chain[-1]

    def read(self, a: Labeled) -> Softmax:
        if len(a.value.inputs) != 2 or a.value.args.get("rounding_mode"):
            raise NoMatch(_FORM)
        terms, total = (self._source(a.operand(value)) for value in a.value.inputs)
        floor: float | None = 0.0
        if total.value.op == "add" and total.value.args["alpha"] == 1:
            floor = masks.constant(total.value.args["other"])
            total = self._source(total.operand(total.value.args["self"]))
        if total.value.op != "sum" or floor is None or not 0 <= floor < 1e30:
            raise NoMatch(_FORM)
        tokens = self._summed_axes(terms, total)
        exp, factor = self._exponentials(terms)
        shifted = exp.operand(exp.value.args["self"])
        scores, own_maximum = self._without_maximum(shifted, tokens, floor)
        stable = own_maximum and not factor
        return Softmax(scores, tokens, tuple(self.inner), factor, stable, scores is not shifted)

    def _summed_axes(self, terms: Labeled, total: Labeled) -> list[Axis]:
        """Those of `terms`, if `total` is their own sum, and lies along their other axes."""
        given, summed = before_sum(total)
        given, found = self._source(given), []
        if given.value is not terms.value or len(given.axes) != len(terms.axes):
            raise NoMatch(_FORM)
        for mine, theirs in zip(terms.axes, given.axes, strict=True):
            if theirs in flat_axes(summed) and theirs.size == mine.size:
                found.append(mine)
            elif theirs is not mine:
                raise NoMatch("the exponentials are divided by the sums of other sequences or hops")
        return found

    def _exponentials(self, terms: Labeled) -> tuple[Labeled, Labeled | None]:
        factor = None
        if terms.value.op == "mul" and len(terms.value.inputs) == 2:
            pair = sorted(terms.value.inputs, key=lambda value: origin(value).op == "exp")
            factor, terms = terms.operand(pair[0]), self._source(terms.operand(pair[1]))
        if terms.value.op != "exp":
            raise NoMatch(_FORM)
        return terms, factor

    def _without_maximum(
        self, scores: Labeled, tokens: list[Axis], floor: float
    ) -> tuple[Labeled, bool]:
        """The scores before a maximum is subtracted, and whether that is each hop's own."""
        value = scores.value
        if value.op != "sub" or len(value.inputs) != 2:
            return scores, False
        maximum = scores.operand(value.args["other"])
        if origin(maximum.value).op not in ("max", "amax") or value.args["alpha"] != 1:
            return scores, False
        if floor or set(maximum.axes) & set(flat_axes(tokens)):
            raise NoMatch("the maximum that is subtracted does not cancel, so this is no softmax")
        self.inner.append(value)
        maximum, scores = self._source(maximum), scores.operand(value.args["self"])
        try:
            *_, source = back_through_views(scores)
            return scores, self._summed_axes(source, maximum) == flat_axes(tokens)
        except NoMatch:
            return scores, False
