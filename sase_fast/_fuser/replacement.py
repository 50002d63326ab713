"""The nodes that stand for a match: views of its operands, one call, and views of its results."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from .._core.copies import cast
from .._ops.pool.types import Request
from .axes import Axis, Labeled
from .fused_call import FusedCall
from .region import Region
from .views import ViewBuilder
from .weighted_sum import weighted_sum


def operands(region: Region) -> dict[str, Labeled]:
    """By the op's names."""
    match = region.match
    first, gate, mask = match.first, match.gate, region.mask
    found: dict[str, Labeled | None]
    if region.split:
        found = {"h": match.root(first.output), "gate": gate and match.root(gate.output)}
    else:
        found = {"h": match.h, "w1": first.weight, "b1": first.bias}
        found |= {"gate_weight": gate and gate.weight, "gate_bias": gate and gate.bias}
    found |= {"w2": match.w2, "b2": match.b2, "mask": mask and mask.tensor}
    if not region.scorer_alone and (region.split or not match.pools_h):
        found["values"] = match.values
    return {name: labeled for name, labeled in found.items() if labeled}


def _leaves_casts_to_the_call(region: Region, given: dict[str, Labeled]) -> bool:
    """Those from float32, if the kernel may make them: see _ops/pool/casts.py."""
    tensors = [operand.value.tensor for name, operand in given.items() if name != "mask"]
    dtype, result = region.match.dtype, region.results[region.last_stage].value
    if result.requires_grad or not tensors[0].is_cpu or dtype == torch.float32:
        return False
    return {t.dtype for t in tensors} - {dtype} == {torch.float32}


def _fused_call(region: Region, precision: str, casts: bool) -> FusedCall:
    match, results, keep = region.match, region.results, region.match.keep_probability
    results = results | (region.sum.results if region.sum else {})
    dtypes = {name: labeled.value.tensor.dtype for name, labeled in results.items()}
    wide_a = dtypes.get("attention", match.dtype) != match.dtype  # the kernel's has h's dtype
    request = Request(
        activation=match.activation,
        precision=precision,
        # Dropout on each of two branches is, in distribution, one dropout on their product.
        hidden_dropout=1 - (math.sqrt(keep) if match.gate else keep),
        attention="attention" in results and not wide_a,
        scores="scores" in results or wide_a,
        partial=True,
        projected=region.split,
        dm_to_values_only=region.sum is not None,
        cast_to=match.dtype if casts else None,
    )
    return FusedCall(
        request=request,
        masking=region.mask and region.mask.masking,
        scorer_alone=region.scorer_alone is not None,
        m_dtype=dtypes.get("sum"),
        a_dtype=dtypes.get("attention"),
        s_dtype=dtypes.get("scores"),
    )


def _axes_of_operands(region: Region) -> dict[str, list[list[Axis]]]:
    """Those of each dimension, as the op takes them."""
    m = region.match
    tokens, weight, bias = [m.batch, m.n], [m.da, m.d], [m.da]
    axes = {"h": [*tokens, m.da if region.split else m.d], "gate": [*tokens, m.da]}
    axes |= {"values": [*tokens, m.dv], "mask": tokens, "w2": [m.r, m.da], "b2": [m.r]}
    return axes | {"w1": weight, "gate_weight": weight, "b1": bias, "gate_bias": bias}


def write(
    region: Region,
    views: ViewBuilder,
    replaced: dict[fx.Node, fx.Node],
    given: dict[str, Labeled],
    copied: Collection[str],
    precision: str,
) -> list[tuple[Region, dict[fx.Node, fx.Node]]]:
    """For the region and then its sum, maps the results' nodes to new ones, as `replaced` does."""
    match, axes, t = region.match, _axes_of_operands(region), {}
    call_casts = _leaves_casts_to_the_call(region, given)
    for name, operand in given.items():
        node = operand.value.node
        assert node is not None
        t[name] = views.to_operand(replaced.get(node, node), operand, axes[name])
        if name in ("w2", "b2") and not region.scorer_alone and match.scale != 1:
            t[name] = (t[name] * match.scale).to(match.dtype)
        elif name != "mask" and operand.value.tensor.dtype != match.dtype and not call_casts:
            t[name] = views.call(cast, t[name], match.dtype)
        elif name != "mask" and name in copied:  # the op copies its mask anyway
            t[name] = t[name].clone()

    made = views.call(_fused_call(region, precision, call_casts).function(), **t)
    written = [(region, _results(region, views, made))]
    if region.sum:
        a = match.root(match.a_in_sum)
        assert a.value.node is not None
        with views.tracer.graph.inserting_before(match.trace.nodes[region.sum.place]):
            weights = views.to_operand(a.value.node, a, [match.batch, match.r, match.n])
            m = views.call(weighted_sum, made[0], weights, t["h"])
            written.append((region.sum, _results(region.sum, views, [m])))
    return written


def _results(region: Region, views: ViewBuilder, made: Any) -> dict[fx.Node, fx.Node]:
    match, new = region.match, {}
    last_axes = {"sum": match.dv, "attention": match.n, "scores": match.n}
    for place, (name, last) in enumerate(last_axes.items()):
        if result := region.results.get(name):
            assert result.value.node is not None
            observed = bool(match.trace.observers_of(result.value))
            view = views.to_result(made[place], [match.batch, match.r, last], result, observed)
            new[result.value.node] = view.node
    return new
