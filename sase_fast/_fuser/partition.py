"""Cutting a graph for Inductor, so that the tensors that it returns keep their true gradients.

A compiled graph is one autograd node. If it returns both A and M, M no longer depends on that A.
So the graph is cut after each returned tensor that a later step takes its gradient through.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from .._ops.pool.chain import CHAINED
from . import torch_private
from .aten_trace import AtenTrace, restoring_modes, target_name

Compiler = Callable[[fx.GraphModule, list[Any]], Any]
_A_AND_S = 1, 3  # among the results of CHAINED


def _returned(trace: AtenTrace) -> set[int]:
    """The ids of the graph's results that have a gradient."""
    return {id(t) for t in trace.observers.get(trace.nodes[-1], ()) if t.requires_grad}


def _cuts(trace: AtenTrace) -> list[int]:
    """The steps after which to cut."""
    returned = _returned(trace)
    cuts = set()
    for node, value in trace.result.items():
        if id(value.tensor) not in returned or not node.op.startswith("call"):
            continue
        final = max([value.step, *trace.writes(value)])
        for user in node.users:
            # AOTAutograd can also scramble a detached twin of a view that it returns.
            needs_it = trace.is_differentiable(user) or target_name(user) == "detach"
            if needs_it and trace.step_of[user] > final:
                cuts.add(final)
    return sorted(cuts)


def _needs_a_cut_inside_a_node(trace: AtenTrace) -> bool:
    """Whether it returns a result of the module or of a checkpoint that another depends on."""
    returned = _returned(trace)
    subgraphs = {subgraph.module: subgraph for subgraph in trace.subgraphs}
    for node, value in trace.result.items():
        source = node.args[0] if node.target is operator.getitem else None
        if id(value.tensor) not in returned or not isinstance(source, fx.Node):
            continue
        if source.target is CHAINED.overload and node.args[1] in _A_AND_S:
            return True
        subgraph = subgraphs.get(torch_private.checkpointed_subgraph(trace.module, source))  # type: ignore[arg-type]
        if subgraph is not None and (_cuts(subgraph) or _needs_a_cut_inside_a_node(subgraph)):
            return True
    return False


def _can_be_cut(trace: AtenTrace, cuts: list[int]) -> bool:
    """A partition can neither hook nor overwrite what an earlier one has made."""
    crossing = (
        value.step <= cut < write
        for value in trace.values
        for write in trace.writes(value)
        for cut in cuts
        if not trace.is_input(value)
    )
    return not trace.autograd_mutators and not any(crossing)


def _gives_a_tuple(trace: AtenTrace, node: fx.Node) -> bool:
    """The trace knows a maximum by its values."""
    several = isinstance(node.meta.get("example_value"), tuple) or node not in trace.result
    return several and node.op != "placeholder"


def _split(trace: AtenTrace, cuts: list[int]) -> fx.GraphModule:
    # Steps in place and idle casts give one tensor several nodes. A partition would return several.
    first: dict[int, fx.Node] = {}
    for node, value in trace.result.items():
        if not _gives_a_tuple(trace, node) and first.setdefault(id(value.tensor), node) is not node:
            node.replace_all_uses_with(first[id(value.tensor)])
    partition = {node: sum(cut < step for cut in cuts) for step, node in enumerate(trace.nodes)}
    for node in trace.nodes:  # only tensors and numbers pass between partitions, and no tuple
        source = node.args[0] if node.target is operator.getitem else None
        if isinstance(source, fx.Node) and _gives_a_tuple(trace, source):
            partition[node] = partition[source]
    split = split_module(
        trace.module, trace.module, partition.__getitem__, keep_original_order=True
    )
    assert isinstance(split, fx.GraphModule)
    return split


class _CompiledPartition(torch.nn.Module):
    def __init__(self, compiled: Any, single: bool) -> None:
        super().__init__()
        self.compiled, self.single = compiled, single

    def forward(self, *args: Any) -> Any:
        results = self.compiled(*args)
        return results[0] if self.single else results


class _PartitionCompiler(fx.Interpreter):
    """Runs the partitions on fake tensors, to learn the inputs of each."""

    def __init__(self, module: fx.GraphModule, compiler: Compiler, fake_mode: Any) -> None:
        super().__init__(module)
        self.compiler, self.fake_mode = compiler, fake_mode

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        partition = self.fetch_attr(target)
        with torch_private.replaying(self.fake_mode), restoring_modes():
            results = partition(*args)
        end = partition.graph.output_node()
        if single := not isinstance(end.args[0], tuple):  # a compiler takes only a tuple
            end.args = ((end.args[0],),)
            partition.recompile()
        compiled = self.compiler(partition, list(args))
        setattr(self.module, target, _CompiledPartition(compiled, single))
        return results


def needs_cuts(trace: AtenTrace) -> bool:
    several_results = len(trace.nodes[-1].all_input_nodes) > 1
    return several_results and (bool(_cuts(trace)) or _needs_a_cut_inside_a_node(trace))


def compiled(trace: AtenTrace, inputs: list[Any], compiler: Compiler) -> Any:
    """A graph that has to be cut, and cannot be, is run as it is."""
    if _needs_a_cut_inside_a_node(trace):
        return torch_private.as_eager(trace.module)
    if not (cuts := _cuts(trace)):
        return compiler(trace.module, inputs)
    if not _can_be_cut(trace, cuts):
        return torch_private.as_eager(trace.module)
    split = _split(trace, cuts)
    fake_mode, fakes = torch_private.as_fakes(inputs)
    _PartitionCompiler(split, compiler, fake_mode).run(*fakes)
    return split.forward
