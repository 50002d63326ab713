"""Which axis is which, followed backwards through views and products.

Axes are told apart by identity, never by size, so equal sizes cannot confuse them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from . import torch_private
from .aten_trace import Value

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "clone", "alias"}
PRODUCTS = {"mm", "addmm", "bmm", "mv", "addmv", "convolution", "sum"}


class NoMatch(Exception):
    """Why a softmax is left alone."""


def symbolic(size: Any) -> Any:
    return torch_private.expression(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)


@dataclass(eq=False)
class Axis:
    size: Any
    factors: tuple["Axis", ...] = ()  # outer and inner, once a view has cut it


Layout = list[list[Axis]]  # each dimension's axes, outermost first; none for a size of 1


def flat_axes(axes: Iterable[Axis]) -> list[Axis]:
    return [leaf for axis in axes for leaf in (flat_axes(axis.factors) if axis.factors else [axis])]


def new_axes(size: Any) -> list[Axis]:
    return [] if symbolic(size) == 1 else [Axis(symbolic(size))]


class Labeled(NamedTuple):
    """A value, with the axes that make up each of its dimensions."""

    value: Value
    layout: Layout

    @property
    def axes(self) -> list[Axis]:
        return flat_axes(axis for dimension in self.layout for axis in dimension)

    def operand(self, value: Value) -> "Labeled":
        """An input that is broadcast to this shape."""
        own = self.layout[len(self.layout) - len(value.shape) :]
        pairs = zip(value.shape, own, strict=True)
        return Labeled(value, [[] if symbolic(size) == 1 else axes for size, axes in pairs])


def _quotient(a: Any, b: Any) -> Any:
    q = sympy.cancel(a / b) if b != 0 else None
    return q if q is not None and sympy.denom(q) == 1 else None


def _regrouped(axes: list[Axis], shape: tuple[Any, ...]) -> Layout:
    layout: Layout = []
    for size in map(symbolic, shape):
        layout.append([])
        while size != 1:
            if axes and (rest := _quotient(size, axes[0].size)) is not None:
                layout[-1].append(axes.pop(0))
                size = rest
            elif axes and (inner := _quotient(axes[0].size, size)) is not None:
                axes[0].factors = Axis(size), Axis(inner)
                axes[:1] = axes[0].factors
            else:
                raise NoMatch("a reshape mixes axes up, where a transpose may have been meant")
    return layout


def _order(value: Value, rank: int) -> list[int]:
    if value.op == "permute":
        return [dim % rank for dim in value.args["dims"]]
    order = list(range(rank))
    if rank > 1:
        i, j = (0, 1) if value.op == "t" else (value.args["dim0"], value.args["dim1"])
        order[i], order[j] = order[j], order[i]
    return order


def is_cast(value: Value) -> bool:
    if value.op != "_to_copy":
        return False
    old, new = value.args["self"].tensor, value.tensor
    return bool(old.is_floating_point() and new.is_floating_point() and old.device == new.device)


def view_source(value: Value) -> Value | None:
    """What this is a view, a copy or a repetition of."""
    if not value.inputs:
        return None
    source = value.inputs[0]
    old, new = ([symbolic(size) for size in v.shape] for v in (source, value))
    if value.op in ("repeat", "cat"):
        aligned = zip(old[::-1], new[::-1], strict=False)
        same = len(set(value.inputs)) == 1 and all(a in (1, b) for a, b in aligned)
    elif value.op in ("select", "slice"):
        same = sympy.prod(old) == sympy.prod(new)
    else:
        same = value.op in _RESHAPES | {"permute", "transpose", "t", "expand"}
        same = same and source.tensor.dtype == value.tensor.dtype
    return source if same else None


def before_view(labeled: Labeled) -> Labeled | None:
    value = labeled.value
    if (source := view_source(value)) is None:
        return None
    if value.op in ("expand", "repeat", "cat"):
        return labeled.operand(source)
    if value.op in ("permute", "transpose", "t"):
        order = _order(value, len(labeled.layout))
        return Labeled(source, [labeled.layout[order.index(i)] for i in range(len(order))])
    return Labeled(source, _regrouped(labeled.axes, source.shape))


def back_through_views(labeled: Labeled | None) -> Iterator[Labeled]:
    """`labeled` itself, then each thing that it is a view or a cast of."""
    while labeled is not None:
        yield labeled
        value = labeled.value
        labeled = labeled.operand(value.args["self"]) if is_cast(value) else before_view(labeled)


def origin(value: Value) -> Value:
    """What it is a view or a cast of, directly or not."""
    while (source := value.args["self"] if is_cast(value) else view_source(value)) is not None:
        value = source
    return value


def before_sum(labeled: Labeled) -> tuple[Labeled, list[Axis]]:
    """The terms of a sum or a maximum, and the axes that it takes away."""
    a = labeled.value.args
    shape = a["self"].shape
    given = [a["dim"]] if isinstance(a.get("dim"), int) else a.get("dim") or range(len(shape))
    dims = {dim % max(len(shape), 1) for dim in given}
    kept = iter(
        axes for i, axes in enumerate(labeled.layout) if not (a.get("keepdim") and i in dims)
    )
    layout = [new_axes(size) if i in dims else next(kept) for i, size in enumerate(shape)]
    return Labeled(a["self"], layout), [
        a for i, axes in enumerate(layout) if i in dims for a in axes
    ]


class Product(NamedTuple):
    left: Labeled
    right: Labeled
    summed: list[Axis]
    bias: Labeled | None = None
    inner: tuple[Value, ...] = ()  # of a product written as a multiplication and a sum


def as_product(labeled: Labeled) -> Product | None:
    value, out = labeled
    a = value.args
    if value.op not in PRODUCTS or a.get("alpha", 1) != 1 or a.get("beta", 1) != 1:
        return None
    if value.op == "sum":
        given, summed = before_sum(labeled)
        *_, terms = chain = list(back_through_views(given))
        if terms.value.op != "mul" or len(terms.value.inputs) != 2:
            return None
        left, right = map(terms.operand, terms.value.inputs)
        return Product(left, right, summed, inner=tuple(link.value for link in chain))
    if value.op == "convolution":
        x, w, k = a["input"], a["weight"], new_axes(a["weight"].shape[1])
        ones = {*w.shape[2:], *a["stride"], a["groups"]}
        if ones != {1} or any(a["padding"]) or a["transposed"]:
            return None
        bias = a["bias"] and Labeled(a["bias"], [out[1]])
        return Product(
            Labeled(x, [out[0], k, *out[2:]]),
            Labeled(w, [out[1], k, *[[]] * len(out[2:])]),
            k,
            bias,
        )
    *added, x, y = value.inputs
    k = new_axes(x.shape[-1])
    layouts = ([*out, k], [k]) if len(y.shape) == 1 else ([*out[:-1], k], [*out[:-2], k, out[-1]])
    return Product(
        Labeled(x, layouts[0]),
        Labeled(y, layouts[1]),
        k,
        labeled.operand(added[0]) if added else None,
    )
