"""Writing into the graph the views between the model's layouts and the op's.

Only those that change something are written, as without a compiler each one costs its call.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from .._core.copies import contiguous
from . import torch_private
from .aten_trace import Value
from .axes import Axis, Labeled, NoMatch, flat_axes, symbolic

# Strides hold max(1, size), and a symbolic size is never 0.
_POSITIVE = lambda e: type(e).__name__ == "Max" and e.args[0] == 1, lambda e: e.args[-1]


def _strides(value: Value) -> list[Any]:
    return [symbolic(stride).replace(*_POSITIVE) for stride in value.strides]


def memory_order(value: Value) -> list[int]:
    """A replacement gets the original's strides, on which a later .view may depend."""
    strides, sizes = _strides(value), [symbolic(size) for size in value.shape]
    left = [dim for dim, size in enumerate(sizes) if size != 1]
    order: list[int] = []
    expected = symbolic(1)
    while dims := [dim for dim in left if strides[dim] == expected]:
        order.insert(0, dims[0])
        left.remove(dims[0])
        expected *= sizes[dims[0]]
    if left:
        raise NoMatch("a result is not dense in memory")
    long_ones = iter(order)
    return [dim if size == 1 else next(long_ones) for dim, size in enumerate(sizes)]


def _sizes(groups: Sequence[Sequence[Axis]]) -> list[Any]:
    return [sympy.Mul(*(axis.size for axis in flat_axes(group))) for group in groups]


def _permuted(t: fx.Proxy, order: list[int]) -> Any:
    return t if order == sorted(order) else t.permute(order)


class ViewBuilder:
    """Whatever is done to its proxies becomes nodes, at the graph's point of insertion."""

    def __init__(self, graph: fx.Graph, symbols: dict[Any, fx.Node]) -> None:
        self.tracer = fx.proxy.GraphAppendingTracer(graph)
        self.symbols = {symbol: self.proxy(node) for symbol, node in symbols.items()}

    def proxy(self, node: fx.Node) -> Any:
        return fx.Proxy(node, self.tracer)

    def call(self, function: Any, *args: Any, **keywords: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, args, keywords)

    def _numbers(self, sizes: Sequence[Any]) -> list[Any]:
        return [int(s) if s.is_number else torch_private.evaluated(s, self.symbols) for s in sizes]

    def _reshaped(self, t: fx.Proxy, old: list[Any], new: list[Any]) -> Any:
        return t if old == new else t.reshape(self._numbers(new))

    def _move(
        self, t: Any, shape: list[Any], have: list[Axis], groups: Sequence[Sequence[Axis]]
    ) -> Any:
        """A dimension for each group. Axes that t lacks are repeated, and spare ones cut."""
        want = [axis for group in groups for axis in flat_axes(group)]
        if have != want:
            t = self._reshaped(t, shape, [axis.size for axis in have])
            kept, shape = [axis for axis in have if axis in want], [axis.size for axis in want]
            if kept != have:
                t = t[tuple(slice(None) if axis in want else 0 for axis in have)]
            t = _permuted(t, [kept.index(axis) for axis in want if axis in kept])
            if len(kept) < len(want):
                t = t[tuple(slice(None) if axis in kept else None for axis in want)]
                t = t.expand(self._numbers(shape))
        return self._reshaped(t, shape, _sizes(groups))

    def to_operand(self, node: fx.Node, labeled: Labeled, groups: Sequence[Sequence[Axis]]) -> Any:
        """An operand, as the op takes it."""
        shape = [symbolic(size) for size in labeled.value.shape]
        return self._move(self.proxy(node), shape, labeled.axes, groups)

    def to_result(
        self, t: Any, groups: Sequence[Sequence[Axis]], target: Labeled, is_observed: bool
    ) -> Any:
        """A result, as the model made it."""
        order = memory_order(target.value)
        have = [axis for group in groups for axis in flat_axes(group)]
        t = self._move(t, _sizes(groups), have, [target.layout[dim] for dim in order])
        t = _permuted(self.call(contiguous, t), [order.index(dim) for dim in range(len(order))])
        # A view that is made without gradients could not be changed in place with them.
        if not target.value.requires_grad:
            return t.detach()
        if is_observed:  # detach_() refuses a view
            t = self.call(
                torch_private.unsafe_view, t, self._numbers(list(map(symbolic, target.value.shape)))
            )
        return t

    def empty_like(self, value: Value) -> Any:
        """Its shape, strides and dtype, without its numbers."""
        sizes = self._numbers([symbolic(size) for size in value.shape])
        like = {"dtype": value.tensor.dtype, "device": value.tensor.device}
        return self.call(torch.empty_strided, sizes, self._numbers(_strides(value)), **like)
