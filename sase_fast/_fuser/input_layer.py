"""Giving a graph's Linear, activation and dropout to FusedLinear's kernel.

Each step has to be the only user of the one before, so nobody can see what is erased.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.nn import functional

from .._core.activations import ACTIVATIONS
from .._core.extension import KERNEL_DTYPES
from .._ops.linear.call import call_linear
from .aten_trace import AtenTrace, Value
from .axes import symbolic
from .match import activation_of


class InputLayer(NamedTuple):
    nodes: list[fx.Node]
    activation: str
    p: float
    weight_size: Any


def _operands(linear: fx.Node) -> dict[str, Any]:
    return (
        {"bias": None}
        | dict(zip(("input", "weight", "bias"), linear.args, strict=False))
        | linear.kwargs
    )


def _next_step(trace: AtenTrace, node: fx.Node) -> tuple[fx.Node, Value] | None:
    """Its only user, if that is one operation on it alone, in the same modes."""
    if len(node.users) != 1 or (value := trace.result.get(user := next(iter(node.users)))) is None:
        return None
    alone = value.inputs == [trace.result[node]] and user.all_input_nodes == [node]
    same_modes = trace.modes[trace.step_of[user]] == trace.modes[trace.step_of[node]]
    return (user, value) if alone and same_modes and user not in trace.observers else None


def input_layers(trace: AtenTrace) -> Iterator[InputLayer]:
    """Among the nodes that the graph still has."""
    for node in list(trace.module.graph.nodes):
        if node.target is not functional.linear or node not in trace.result:
            continue
        z, weight = trace.result[node].tensor, trace.result.get(_operands(node)["weight"])
        if weight is None or not (z.is_cpu and z.dtype in KERNEL_DTYPES and z.is_contiguous()):
            continue
        if (second := _next_step(trace, node)) is None:
            continue
        if (activation := activation_of(second[1])) not in ACTIVATIONS:
            continue
        nodes, p = [node, second[0]], 0.0
        if (third := _next_step(trace, second[0])) and third[1].op == "native_dropout":
            args = third[1].args
            if isinstance(args["p"], float) and args["train"] is not False:
                nodes, p = [*nodes, third[0]], args["p"]
        yield InputLayer(nodes, activation, p, symbolic(weight.tensor.numel()))


def replace(graph: fx.Graph, layer: InputLayer, precision: str) -> None:
    run = partial(call_linear, activation=layer.activation, p=layer.p, precision=precision)

    def sase_fast_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return run(input, weight, bias, None)

    with graph.inserting_before(layer.nodes[0]):
        fused = graph.call_function(sase_fast_linear, kwargs=_operands(layer.nodes[0]))
    layer.nodes[-1].replace_all_uses_with(fused)
    for node in reversed(layer.nodes):
        graph.erase_node(node)
