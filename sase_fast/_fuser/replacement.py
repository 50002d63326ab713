"""The nodes that stand for a match: its operands arranged, one call, and its results."""

import math
from collections.abc import Collection
from typing import Any

from torch import fx

from .._ops.pool.types import Request
from .arrange import Arranger
from .axes import Axis, Seen
from .call import Pooling
from .match import Match


def operands(match: Match, scorer_alone: bool) -> dict[str, Seen]:
    """By the op's names."""
    first, gate, mask = match.first, match.gate, match.mask
    found: dict[str, Seen | None]
    if match.split:
        found = {"h": match.root(first.output), "gate": gate and match.root(gate.output)}
    else:
        found = {"h": match.h, "w1": first.weight, "b1": first.bias}
        found |= {"gate_weight": gate and gate.weight, "gate_bias": gate and gate.bias}
    found |= {"w2": match.w2, "b2": match.b2, "mask": mask and mask.tensor}
    if not scorer_alone and (match.split or not _pools_h(match)):
        found["values"] = match.values
    return {name: seen for name, seen in found.items() if seen}


def _pools_h(k: Match) -> bool:
    def roles(seen: Seen, features: list[Axis]) -> list[Any]:
        return [features.index(axis) if axis in features else axis for axis in seen.axes]

    same = k.values.value is k.h.value and roles(k.values, k.dv) == roles(k.h, k.d)
    return same and [axis.size for axis in k.dv] == [axis.size for axis in k.d]


def _pooling(match: Match, results: dict[str, Seen], precision: str) -> Pooling:
    dtypes = {name: seen.value.tensor.dtype for name, seen in results.items()}
    wide_a = dtypes.get("attention", match.dtype) != match.dtype  # the kernel's has h's dtype
    request = Request(
        activation="relu" if match.relu else "tanh",
        precision=precision,
        # Dropout on each of two branches is, in distribution, one dropout on their product.
        hidden_dropout=1 - (math.sqrt(match.keep) if match.gate else match.keep),
        attention="attention" in results and not wide_a,
        scores="scores" in results or wide_a,
        partial=True,
        projected=match.split,
    )
    return Pooling(
        request=request,
        masking=match.mask and match.mask.masking,
        m_dtype=dtypes.get("sum"),
        a_dtype=dtypes.get("attention"),
        s_dtype=dtypes.get("scores"),
    )


def write(
    k: Match,
    arrange: Arranger,
    replaced: dict[fx.Node, fx.Node],
    given: dict[str, Seen],
    copied: Collection[str],
    results: dict[str, Seen],
    precision: str,
) -> dict[fx.Node, fx.Node]:
    """Maps the nodes of the results to new ones, as `replaced` does for earlier calls."""
    tokens, t = [k.batch, k.n], {}
    groups = {"h": [*tokens, k.da if k.split else k.d], "gate": [*tokens, k.da]}
    groups |= {"values": [*tokens, k.dv], "mask": tokens, "w2": [k.r, k.da], "b2": [k.r]}
    groups |= {"w1": [k.da, k.d], "gate_weight": [k.da, k.d], "b1": [k.da], "gate_bias": [k.da]}
    for name, seen in given.items():
        assert seen.value.node is not None
        t[name] = arrange.take(replaced.get(seen.value.node, seen.value.node), seen, groups[name])
        if name in ("w2", "b2") and "sum" in results and k.scale != 1:
            t[name] = (t[name] * k.scale).to(k.dtype)
        elif name != "mask" and seen.value.tensor.dtype != k.dtype:
            t[name] = t[name].to(k.dtype)
        elif name != "mask" and name in copied:  # the op copies its mask anyway
            t[name] = t[name].clone()

    made, new = arrange.call(_pooling(k, results, precision).function(), **t), {}
    for place, (name, last) in enumerate({"sum": k.dv, "attention": k.n, "scores": k.n}.items()):
        if name in results:
            seen = results[name]
            assert seen.value.node is not None
            leaves = bool(k.tape.given_to(seen.value))
            result = arrange.give(made[place], [k.batch, k.r, last], seen, leaves)
            new[seen.value.node] = result.node
    return new
