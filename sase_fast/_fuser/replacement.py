"""The nodes that stand for a match: its operands arranged, one call, and its results."""

import math
from typing import Any

from torch import fx

from .._api.prepare import Request
from .arrange import Arranger
from .axes import Axis, Seen
from .call import Pooling
from .match import Match


def operands(match: Match) -> dict[str, Seen]:
    """By the op's names."""
    first, gate, mask = match.first, match.gate, match.mask
    found: dict[str, Seen | None]
    if match.split:
        found = {"h": match.root(first.output), "gate": gate and match.root(gate.output)}
    else:
        found = {"h": match.h, "w1": first.weight, "b1": first.bias}
        found |= {"gate_weight": gate and gate.weight, "gate_bias": gate and gate.bias}
    found |= {"w2": match.w2, "b2": match.b2, "mask": mask and mask.tensor}
    found["values"] = None if _pools_h(match) and not match.split else match.values
    return {name: seen for name, seen in found.items() if seen}


def _pools_h(k: Match) -> bool:
    def roles(seen: Seen, features: list[Axis]) -> list[Any]:
        return [features.index(axis) if axis in features else axis for axis in seen.axes]

    same = k.values.value is k.h.value and roles(k.values, k.dv) == roles(k.h, k.d)
    return same and [axis.size for axis in k.dv] == [axis.size for axis in k.d]


def _pooling(match: Match, want_a: bool, want_s: bool, precision: str) -> Pooling:
    m_dtype, a_dtype, s_dtype = (seen.value.tensor.dtype for seen in (match.m, match.a, match.s))
    wide_a = want_a and a_dtype != match.dtype  # the kernel's A has the dtype of h
    masking = match.mask and match.mask.masking
    request = Request(
        activation="relu" if match.relu else "tanh",
        precision=precision,
        # Dropout on each of two branches is, in distribution, one dropout on their product.
        hidden_dropout=1 - (math.sqrt(match.keep) if match.gate else match.keep),
        attention=want_a and not wide_a,
        scores=want_s or wide_a,
        partial=bool(wide_a or match.floor or (masking and masking.multiplied)),
        projected=match.split,
    )
    return Pooling(
        request=request,
        masking=masking,
        floor=match.floor,
        m_dtype=m_dtype,
        a_dtype=a_dtype if want_a else None,
        s_dtype=s_dtype if want_s else None,
    )


def _scaled(
    k: Match, arrange: Arranger, t: Any, hops: list[list[Axis]], latest: Any, undo: bool = False
) -> Any:
    """With every temperature put into it, or taken out again."""
    t = t if k.scale == 1 else t / k.scale if undo else t * k.scale
    for by, divides in k.temperatures:
        if isinstance(by, fx.Node):
            factor = arrange.proxy(by)
        else:  # one number stays without axes, as it may be on another device
            factor = arrange.take(latest(by), by, hops if by.axes else [])
            if k.unscaled:  # beyond this the attention is flat anyway, and inf cannot be undone
                factor = factor.float().clamp(-1e18, 1e18)
        t = t / factor if divides != undo else t * factor
    return t


def write(
    k: Match,
    arrange: Arranger,
    replaced: dict[fx.Node, fx.Node],
    want_a: bool,
    want_s: bool,
    precision: str,
) -> list[fx.Node | None]:
    """Returns the nodes of M, A and S. `replaced` maps old nodes to earlier calls' results."""

    def latest(seen: Seen) -> fx.Node:
        assert seen.value.node is not None
        return replaced.get(seen.value.node, seen.value.node)

    tokens, given, t = [k.batch, k.n], operands(k), {}
    groups = {"h": [*tokens, k.da if k.split else k.d], "gate": [*tokens, k.da]}
    groups |= {"values": [*tokens, k.dv], "mask": tokens, "w2": [k.r, k.da], "b2": [k.r]}
    groups |= {"w1": [k.da, k.d], "gate_weight": [k.da, k.d], "b1": [k.da], "gate_bias": [k.da]}
    for name, seen in given.items():
        t[name] = plain = arrange.take(latest(seen), seen, groups[name])
        if name in ("w2", "b2"):
            t[name] = _scaled(k, arrange, plain, [k.r, []] if name == "w2" else [k.r], latest)
        if name != "mask" and (t[name] is not plain or seen.value.tensor.dtype != k.dtype):
            t[name] = t[name].to(k.dtype)

    results = arrange.call(_pooling(k, want_a, want_s, precision).function(), **t)
    by_token, scores = [k.batch, k.r, k.n], results[2] if want_s else None
    if want_s and k.unscaled:
        scores = _scaled(k, arrange, scores, [k.r, []], latest, undo=True)
        scores = scores.to(k.s.value.tensor.dtype)
    return [
        arrange.give(results[0], [k.batch, k.r, k.dv], k.m).node,
        arrange.give(results[1], by_token, k.a).node if want_a else None,
        arrange.give(scores, by_token, k.s).node if want_s else None,
    ]
