"""Cutting a graph for Inductor, so that the tensors that it returns keep their true gradients.

A compiled graph is one autograd node. If it returns both A and M, M no longer depends on that A.
So the graph is cut after each returned tensor that a later step takes its gradient through.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module

from .._ops.pool.chain import CHAINED
from . import _torch
from .tape import Tape, keeping_modes, target_name

Compiler = Callable[[fx.GraphModule, list[Any]], Any]
_A_AND_S = 1, 3  # among the results of CHAINED


def _cuts(tape: Tape) -> list[int]:
    """The steps after which to cut."""
    returned = {id(t) for t in tape.observers[tape.nodes[-1]] if t.requires_grad}
    cuts = set()
    for node, value in tape.result.items():
        if id(value.tensor) not in returned or not node.op.startswith("call"):
            continue
        final = max([value.step, *tape.writes(value)])
        for user in node.users:
            # AOTAutograd can also scramble a detached twin of a view that it returns.
            needs_it = tape.leads_a_gradient(user) or target_name(user) == "detach"
            if needs_it and tape.nodes.index(user) > final:
                cuts.add(final)
    return sorted(cuts)


def _needs_a_cut_inside_a_node(tape: Tape) -> bool:
    """Whether it returns a result of the module or of a checkpoint that another depends on."""
    returned = {id(t) for t in tape.observers[tape.nodes[-1]] if t.requires_grad}
    parts = {part.module: part for part in tape.parts}
    for node, value in tape.result.items():
        source = node.args[0] if node.target is operator.getitem else None
        if id(value.tensor) not in returned or not isinstance(source, fx.Node):
            continue
        if source.target is CHAINED.overload and node.args[1] in _A_AND_S:
            return True
        part = parts.get(_torch.checkpointed_part(tape.module, source))  # type: ignore[arg-type]
        if (
            part is not None
            and part.observers
            and (_cuts(part) or _needs_a_cut_inside_a_node(part))
        ):
            return True
    return False


def _can_be_cut(tape: Tape, cuts: list[int]) -> bool:
    """A piece can neither hook nor overwrite what an earlier one has made."""
    crossing = (
        value.step <= cut < write
        for value in tape.values
        for write in tape.writes(value)
        for cut in cuts
        if not tape.is_input(value)
    )
    return not tape.changers and not any(crossing)


def _gives_a_tuple(tape: Tape, node: fx.Node) -> bool:
    """The tape knows a maximum by its values."""
    several = isinstance(node.meta.get("example_value"), tuple) or node not in tape.result
    return several and node.op != "placeholder"


def _split(tape: Tape, cuts: list[int]) -> fx.GraphModule:
    # Steps in place and idle casts give one tensor several nodes. A piece would return several.
    first: dict[int, fx.Node] = {}
    for node, value in tape.result.items():
        if not _gives_a_tuple(tape, node) and first.setdefault(id(value.tensor), node) is not node:
            node.replace_all_uses_with(first[id(value.tensor)])
    piece = {node: sum(cut < step for cut in cuts) for step, node in enumerate(tape.nodes)}
    for node in tape.nodes:  # only tensors and numbers pass between pieces, and no tuple
        source = node.args[0] if node.target is operator.getitem else None
        if isinstance(source, fx.Node) and _gives_a_tuple(tape, source):
            piece[node] = piece[source]
    split = split_module(tape.module, tape.module, piece.__getitem__, keep_original_order=True)
    assert isinstance(split, fx.GraphModule)
    return split


class _Piece(torch.nn.Module):
    def __init__(self, compiled: Any, single: bool) -> None:
        super().__init__()
        self.compiled, self.single = compiled, single

    def forward(self, *args: Any) -> Any:
        results = self.compiled(*args)
        return results[0] if self.single else results


class _CompilingEach(fx.Interpreter):
    """Runs the pieces on fake tensors, to learn the inputs of each."""

    def __init__(self, module: fx.GraphModule, compiler: Compiler, fake_mode: Any) -> None:
        super().__init__(module)
        self.compiler, self.fake_mode = compiler, fake_mode

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        piece = self.fetch_attr(target)
        with _torch.replaying(self.fake_mode), keeping_modes():
            results = piece(*args)
        end = piece.graph.output_node()
        if single := not isinstance(end.args[0], tuple):  # a compiler takes only a tuple
            end.args = ((end.args[0],),)
            piece.recompile()
        setattr(self.module, target, _Piece(self.compiler(piece, list(args)), single))
        return results


def compiled(module: fx.GraphModule, inputs: list[Any], compiler: Compiler) -> Any:
    """A graph that has to be cut, and cannot be, is run as it is."""
    results = [
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    ]
    if len(results) < 2 or all(isinstance(t, Tensor) and not t.requires_grad for t in results):
        return compiler(module, inputs)
    tape = Tape(module)
    if tape.observers and _needs_a_cut_inside_a_node(tape):
        return _torch.as_eager(module)
    if not tape.observers or not (cuts := _cuts(tape)):
        return compiler(module, inputs)
    if not _can_be_cut(tape, cuts):
        return _torch.as_eager(module)
    split = _split(tape, cuts)
    fake_mode, fakes = _torch.as_fakes(inputs)
    _CompilingEach(split, compiler, fake_mode).run(*fakes)
    return split.forward
