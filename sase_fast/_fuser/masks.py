"""Telling a mask from anything else that is put into the scores."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from . import torch_private
from .aten_trace import Value
from .axes import Axis, Labeled, NoMatch, back_through_views, view_source
from .normalize import MAX_MASK_FILL

_FILLS = {
    "scalar_tensor": "s",
    "full": "fill_value",
    "full_like": "fill_value",
    "new_full": "fill_value",
}
_POINTWISE = {
    *("eq", "ne", "lt", "le", "gt", "ge", "_to_copy", "add", "sub", "rsub", "mul", "neg", "log"),
    *("bitwise_not", "bitwise_and", "bitwise_or", "logical_not", "logical_and", "logical_or"),
    *("where", "masked_fill"),
}
SIMPLE_STEPS = {*_POINTWISE, *_FILLS, "ones", "ones_like", "new_ones"}


class Masking(NamedTuple):
    dtype: torch.dtype  # of the masked scores
    fill: float | None = None  # None if the mask is added or multiplied
    flipped: bool = False  # the fill goes where it is false, or it is subtracted
    multiplied: bool = False  # into the exponentials of a hand-written softmax

    @property
    def added(self) -> bool:
        return self.fill is None and not self.multiplied


class Mask(NamedTuple):
    tensor: Labeled
    masking: Masking


def _number_given_to(x: Value) -> float | None:
    if x.op in ("ones", "ones_like", "new_ones"):
        return 1.0
    if x.op in ("mul", "neg"):
        a, b = constant(x.args["self"]), constant(x.args.get("other", -1))
        return None if a is None or b is None else a * b
    if x.op in _FILLS:
        return constant(x.args[_FILLS[x.op]])
    source = x.args["self"] if x.op in ("_to_copy", "detach") else view_source(x)
    return x.literal if source is None else constant(source)


def constant(x: Any) -> float | None:
    """The one number that it holds everywhere, if that is known and needs no gradient."""
    if not isinstance(x, Value):
        # Reading a symbolic number pins it. That suits a float attribute, and never a size.
        if isinstance(x, torch.SymFloat):
            symbols = torch_private.expression(x).free_symbols
            return None if any(symbol.is_integer for symbol in symbols) else float(x)
        return float(x) if isinstance(x, int | float) else None
    dtype = x.tensor.dtype
    if x.requires_grad or dtype.is_complex or (number := _number_given_to(x)) is None:
        return None
    stored = torch_private.as_stored(number, dtype)
    overflows = not dtype.is_floating_point and not abs(stored - number) < 1
    return None if overflows else stored


def _holds_large_constant(value: Value, depth: int = 8) -> bool:
    """Only decides whether to fuse: what is added reaches the kernel as it is."""
    if value.op == "log":
        return True
    if not depth or (value.op not in {*_POINTWISE, "slice", "select"} and not view_source(value)):
        return False
    numbers = [constant(x) for x in value.args.values()] if value.op in _POINTWISE else []
    if any(number is not None and abs(number) >= -MAX_MASK_FILL for number in numbers):
        return True
    return any(_holds_large_constant(source, depth - 1) for source in value.inputs)


def varying(labeled: Labeled, depth: int = 8) -> set[Axis]:
    """The axes along which it may change: a mask is often repeated for each hop."""
    try:
        *_, labeled = back_through_views(labeled)
    except NoMatch:
        return set(labeled.axes)
    if labeled.value.op not in _POINTWISE or not depth:
        return set() if constant(labeled.value) is not None else set(labeled.axes)
    found = [varying(labeled.operand(source), depth - 1) for source in labeled.value.inputs]
    return {axis for axes in found for axis in Labeled(labeled.value, [list(axes)]).axes}


def _before_negation(mask: Mask) -> Mask:
    """~real would only have to be negated again."""
    with suppress(NoMatch):
        *_, source = back_through_views(mask.tensor)
        if source.value.op == "bitwise_not" and (given := source.value.args["self"]).node:
            flipped = not mask.masking.flipped
            return Mask(source.operand(given), mask.masking._replace(flipped=flipped))
    return mask


def read_mask(labeled: Labeled) -> tuple[Labeled, Mask] | None:
    """The scores and the mask, if this is the step that masks."""
    value, a = labeled.value, labeled.value.args
    if value.op in ("masked_fill", "where"):
        flipped = value.op == "where" and constant(a["self"]) is None
        if value.op == "masked_fill":
            where, scores, fill = a["mask"], a["self"], a["value"]
        else:
            where, (scores, fill) = a["condition"], (a["self"], a["other"])[:: 1 if flipped else -1]
        if (number := constant(fill)) is None:
            raise NoMatch("the fill is not a constant")
        if not number <= MAX_MASK_FILL:
            raise NoMatch(
                f"a fill of {number:g} does not mask; that takes {MAX_MASK_FILL:g} or less"
            )
        stored = torch_private.as_stored(number, value.tensor.dtype)
        if math.isinf(stored) and not math.isinf(number):
            raise NoMatch(f"a fill of {number:g} overflows {value.tensor.dtype}")
        mask = Mask(labeled.operand(where), Masking(value.tensor.dtype, stored, flipped))
        return labeled.operand(scores), _before_negation(mask)
    if value.op in ("add", "sub") and len(value.inputs) == 2 and a["alpha"] == 1:
        for scores, added in [value.inputs, value.inputs[::-1]][: 2 if value.op == "add" else 1]:
            if _holds_large_constant(added):
                if added.requires_grad:
                    raise NoMatch("the additive mask needs a gradient")
                masking = Masking(value.tensor.dtype, flipped=value.op == "sub")
                return labeled.operand(scores), Mask(labeled.operand(added), masking)
    return None


def multiplied(factor: Labeled) -> Mask:
    """What a hand-written softmax multiplies its exponentials by."""
    if factor.value.requires_grad:
        raise NoMatch("the multiplied mask needs a gradient")
    *_, source = back_through_views(factor)
    if source.value.op == "_to_copy":
        given = source.operand(source.value.args["self"])
        source = given if given.value.tensor.device == factor.value.tensor.device else source
    if source.value.tensor.dtype != torch.bool:  # a cast may round a weight to 0, or not
        source = factor
    return Mask(source, Masking(torch.float32, multiplied=True))
