"""The nodes that stand for a match: its operands arranged, one call, and its results."""

import math
from collections.abc import Collection
from typing import Any

from torch import fx

from .._ops.pool.types import Request
from .axes import Axis, Labeled
from .fused_call import FusedCall
from .match import Match
from .views import ViewBuilder


def operands(match: Match, scorer_alone: bool) -> dict[str, Labeled]:
    """By the op's names."""
    first, gate, mask = match.first, match.gate, match.mask
    found: dict[str, Labeled | None]
    if match.split:
        found = {"h": match.root(first.output), "gate": gate and match.root(gate.output)}
    else:
        found = {"h": match.h, "w1": first.weight, "b1": first.bias}
        found |= {"gate_weight": gate and gate.weight, "gate_bias": gate and gate.bias}
    found |= {"w2": match.w2, "b2": match.b2, "mask": mask and mask.tensor}
    if not scorer_alone and (match.split or not _pools_h(match)):
        found["values"] = match.values
    return {name: labeled for name, labeled in found.items() if labeled}


def _pools_h(match: Match) -> bool:
    def roles(labeled: Labeled, features: list[Axis]) -> list[Any]:
        return [features.index(axis) if axis in features else axis for axis in labeled.axes]

    same = match.values.value is match.h.value and roles(match.values, match.dv) == roles(
        match.h, match.d
    )
    return same and [axis.size for axis in match.dv] == [axis.size for axis in match.d]


def _pooling(match: Match, results: dict[str, Labeled], precision: str) -> FusedCall:
    dtypes = {name: labeled.value.tensor.dtype for name, labeled in results.items()}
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
    return FusedCall(
        request=request,
        masking=match.mask and match.mask.masking,
        m_dtype=dtypes.get("sum"),
        a_dtype=dtypes.get("attention"),
        s_dtype=dtypes.get("scores"),
    )


def write(
    match: Match,
    views: ViewBuilder,
    replaced: dict[fx.Node, fx.Node],
    given: dict[str, Labeled],
    copied: Collection[str],
    results: dict[str, Labeled],
    precision: str,
) -> dict[fx.Node, fx.Node]:
    """Maps the nodes of the results to new ones, as `replaced` does for earlier calls."""
    tokens, t = [match.batch, match.n], {}
    groups = {"h": [*tokens, match.da if match.split else match.d], "gate": [*tokens, match.da]}
    groups |= {
        "values": [*tokens, match.dv],
        "mask": tokens,
        "w2": [match.r, match.da],
        "b2": [match.r],
    }
    groups |= {
        "w1": [match.da, match.d],
        "gate_weight": [match.da, match.d],
        "b1": [match.da],
        "gate_bias": [match.da],
    }
    for name, labeled in given.items():
        assert labeled.value.node is not None
        t[name] = views.to_operand(
            replaced.get(labeled.value.node, labeled.value.node), labeled, groups[name]
        )
        if name in ("w2", "b2") and "sum" in results and match.scale != 1:
            t[name] = (t[name] * match.scale).to(match.dtype)
        elif name != "mask" and labeled.value.tensor.dtype != match.dtype:
            t[name] = t[name].to(match.dtype)
        elif name != "mask" and name in copied:  # the op copies its mask anyway
            t[name] = t[name].clone()

    made, new = views.call(_pooling(match, results, precision).function(), **t), {}
    for place, (name, last) in enumerate(
        {"sum": match.dv, "attention": match.n, "scores": match.n}.items()
    ):
        if name in results:
            labeled = results[name]
            assert labeled.value.node is not None
            observed = bool(match.trace.observers_of(labeled.value))
            result = views.to_result(made[place], [match.batch, match.r, last], labeled, observed)
            new[labeled.value.node] = result.node
    return new
