"""The function that takes a match's place in the graph. It is traced, so its views cost nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._api.prepare import Request, prepare
from .._op.plan import Plan, run
from .._terms.inputs import NO_LAYERS, Inputs
from .._terms.partial import Partial, attention
from . import _torch
from .axes import Axis, Miss, Seen, leaves, symbolic
from .masks import MASKS
from .match import Match


def operands(match: Match) -> dict[str, Seen]:
    first, gate, mask = match.first, match.gate, match.mask
    found = {"h": match.h, "w1": first.weight, "w2": match.w2, "b1": first.bias, "b2": match.b2}
    found |= {
        "gate_weight": gate and gate.weight,
        "gate_bias": gate and gate.bias,
        "mask": mask and mask.tensor,
    }
    return {name: seen for name, seen in (found | {"values": match.values}).items() if seen}


def memory_order(seen: Seen) -> list[int]:
    """A replacement gets the original's strides, on which a later .view may depend."""
    t = seen.value.tensor
    strides = [symbolic(stride) for stride in t.stride()]
    left = [dim for dim, size in enumerate(t.shape) if symbolic(size) != 1]
    order, expected = [], symbolic(1)
    while dims := [dim for dim in left if strides[dim].replace(*_POSITIVE) == expected]:
        order.append(dims[0])
        left.remove(dims[0])
        expected *= symbolic(t.shape[dims[0]])
    if left:
        raise Miss("a result is not dense in memory")
    return [dim for dim in range(t.dim()) if dim not in order] + order[::-1]


# Strides hold max(1, size), and a symbolic size is never 0.
_POSITIVE = lambda e: type(e).__name__ == "Max" and e.args[0] == 1, lambda e: e.args[-1]


class _Arranger:
    """Moves tensors between the model's layouts and the op's."""

    def __init__(self, symbols: dict[Any, Any]) -> None:
        self.symbols = symbols

    def size(self, axes: Sequence[Axis]) -> Any:
        sizes = [axis.size for axis in leaves(axes)]
        return math.prod(
            int(s) if s.is_number else _torch.evaluated(s, self.symbols) for s in sizes
        )

    def move(self, t: Tensor, have: list[Axis], groups: Sequence[Sequence[Axis]]) -> Tensor:
        """A dimension for each group. Axes that t lacks are repeated, and spare ones cut."""
        want = [axis for group in groups for axis in leaves(group)]
        t = t.reshape([self.size([axis]) for axis in have])
        t = t[tuple(slice(None) if axis in want else 0 for axis in have)]
        have = [axis for axis in have if axis in want]
        t = t.permute([have.index(axis) for axis in want if axis in have])
        t = t[tuple(slice(None) if axis in have else None for axis in want)]
        t = t.expand([self.size([axis]) for axis in want])
        return t.reshape([self.size(group) for group in groups])

    def give(self, t: Tensor, have: list[Axis], target: Seen) -> Tensor:
        order = memory_order(target)
        t = self.move(t, have, [target.layout[dim] for dim in order])
        t = t.to(target.value.tensor.dtype, memory_format=torch.contiguous_format, copy=True)
        return t.permute([order.index(dim) for dim in range(len(order))])


def _masked(x: Inputs, match: Match, given: Tensor) -> Inputs:
    assert match.mask is not None
    if match.mask.fill is not None:
        return x._replace(mask=given if match.mask.flipped else ~given)
    # The kernel adds it as the model did, and skips the tokens that it pushes out of reach.
    shift = given.to(match.mask.dtype)
    shift = -shift if match.mask.flipped else shift
    return x._replace(mask=shift.float() - shift.amax(1, keepdim=True) > MASKS / 2, shift=shift)


def _unmasked_scores(x: Inputs, plan: Plan, scores: Tensor) -> Tensor:
    """The model's own scores exist on padding too; a second call scores just those tokens."""
    if x.mask is None:
        return scores
    done = x.mask if x.shift is None else x.mask & (x.shift == 0)
    rest = run(plan.for_other_inputs(), x._replace(mask=~done, shift=None), NO_LAYERS).scores
    assert rest is not None
    return torch.where(done[:, None], scores, rest)


def replacement(
    match: Match, symbols: list[Any], want_a: bool, want_s: bool, precision: str
) -> Any:
    """A function of the operands and then the symbols' sizes, which returns M, A and S."""
    given, k = operands(match), match
    tokens = k.batch, k.n
    groups = {"h": (*tokens, k.d), "values": (*tokens, k.dv), "mask": tokens}
    groups |= {"w1": (k.da, k.d), "gate_weight": (k.da, k.d), "w2": (k.r, k.da)}
    groups |= {"b1": (k.da,), "gate_bias": (k.da,), "b2": (k.r,)}

    def roles(seen: Seen, features: list[Axis]) -> list[Any]:
        return [features.index(axis) if axis in features else axis for axis in seen.axes]

    pools_h = k.values.value is k.h.value and roles(k.values, k.dv) == roles(k.h, k.d)
    pools_h = pools_h and [axis.size for axis in k.dv] == [axis.size for axis in k.d]

    def sase_fast_pool(*args: Any) -> tuple[Tensor | None, ...]:
        arrange = _Arranger(dict(zip(symbols, args[len(given) :], strict=True)))
        t = {
            name: arrange.move(arg, seen.axes, groups[name])
            for (name, seen), arg in zip(given.items(), args, strict=False)
            if not (name == "values" and pools_h)
        }
        if k.scale != 1:
            t |= {name: t[name] * k.scale for name in t.keys() & {"w2", "b2"}}
        x = Inputs(**{name: operand.to(k.dtype) for name, operand in t.items() if name != "mask"})
        # Dropout on each of two branches is, in distribution, one dropout on their product.
        rate = 1 - (math.sqrt(k.keep) if k.gate else k.keep)
        request = Request(
            activation="relu" if k.relu else "tanh",
            precision=precision,
            hidden_dropout=rate,
            scores=want_a or want_s,
            partial=want_a,
        )
        with torch.autocast(x.h.device.type, enabled=False):
            x, plan = prepare(_masked(x, k, t["mask"]) if k.mask else x, request)
            out = run(plan, x, NO_LAYERS)
            m, a, s = out.m, None, None
            if want_a and out.scores is not None:  # in float32, as the model's may be
                whole = Partial.of(out)
                a = attention(out.scores, whole.max, whole.sum, None)
            if want_s and out.scores is not None:
                s = _unmasked_scores(x, plan, out.scores)

        if k.mask and k.mask.fill is not None and k.mask.fill > -math.inf and x.mask is not None:
            empty = ~x.mask.any(1)[:, None, None]  # all its scores are the fill: a plain mean
            m = torch.where(empty, x.pooled.mean(1, keepdim=True, dtype=m.dtype), m)
            a = None if a is None else torch.where(empty, a.new_ones(()) / a.shape[2], a)
        by_token = k.batch + k.r + k.n
        return (
            arrange.give(m, k.batch + k.r + k.dv, k.m),
            None if a is None else arrange.give(a, by_token, k.a),
            None if s is None else arrange.give(s, by_token, k.s),
        )

    return sase_fast_pool
