"""Deciding whether one call can stand for a match's nodes, and putting it there."""

import operator
from typing import Any

import torch
from torch import fx

from .._op import routes
from .._terms.inputs import NO_LAYERS, Inputs
from . import call
from .axes import Miss, symbolic, view_source
from .match import Match
from .tape import Tape

_QUERIES = {"size", "numel", "dim", "getattr", "sym_size.int"}
_TEMPLATES = {"full_like", "ones_like", "zeros_like", "new_full", "new_ones", "new_zeros"}
_AS_OTHER = {"expand_as", "view_as", "reshape_as", "type_as", "to"}


def _reads(tape: Tape, user: fx.Node, node: fx.Node) -> bool:
    """Whether it takes the node's numbers, and not just its shape or dtype."""
    name = getattr(user.target, "__name__", user.target)
    result = tape.result.get(user)
    if name in _QUERIES and result is None:
        return False
    if result and view_source(result) is tape.result[node]:  # as in s.mT.shape
        return any(_reads(tape, later, user) for later in user.users)
    first = bool(user.args) and user.args[0] is node
    return not (first if name in _TEMPLATES else name in _AS_OTHER and not first)


class Rewrite:
    """Constructing it raises Miss if anything else in the graph would notice the change."""

    def __init__(self, match: Match) -> None:
        self.match, self.tape = match, match.tape
        self.step = {node: i for i, node in enumerate(self.tape.nodes)}
        self.stage = {
            node: name
            for name in ("hidden", "scores", "attention", "sum")
            for node, value in self.tape.result.items()
            if value in match.stages[name]
        }
        self.own_steps = {self.step[node] for node in self.stage}
        # In-place steps, such as masked_fill_, change what a reader of an earlier node sees.
        self.readers = {node: self._readers_of(node) for node in self.stage}
        self.used = {self.stage[node] for node, readers in self.readers.items() if readers}
        self.ends = [seen.value.node for seen in (match.m, match.a, match.s)]
        self.wanted = True, "attention" in self.used, "scores" in self.used
        self.operands = [seen.value for seen in call.operands(match).values()]
        read_at = [self.step[reader] for readers in self.readers.values() for reader in readers]
        self.place = min([match.product.step, *read_at])  # the step before which the call goes

        self._refuse_results_inside_other_operations()
        self._refuse_other_uses()
        self._refuse_results_with_gaps()
        self._refuse_late_or_changed_operands()
        self._refuse_changed_results()
        self._refuse_interruptions()
        self._refuse_the_plain_route()
        self.sizes = self._nodes_of_sizes()

    def _readers_of(self, node: fx.Node) -> list[fx.Node]:
        others = [user for user in node.users if user not in self.stage]
        return [user for user in others if _reads(self.tape, user, node)]

    def _refuse_results_inside_other_operations(self) -> None:
        if None in self.ends:
            raise Miss("the softmax is part of a larger operation")

    def _refuse_other_uses(self) -> None:
        match = self.match
        if "hidden" in self.used or match.values.value in match.stages["hidden"]:
            raise Miss("the hidden layer, or scores before their bias or scale, are used elsewhere")
        for node, readers in self.readers.items():
            before_m = self.stage[node] == "sum" and self.tape.result[node] is not match.m.value
            if readers and before_m:
                raise Miss("the weighted tokens are used elsewhere too")

    def _refuse_results_with_gaps(self) -> None:
        match = self.match
        for seen, wanted in zip((match.m, match.a, match.s), self.wanted, strict=True):
            if wanted:
                call.memory_order(seen)

    def _refuse_late_or_changed_operands(self) -> None:
        for value in self.operands:
            node = value.node
            if node is None or node in self.stage or self.step[node] >= self.place:
                raise Miss("the attention or the scores are used before the other operands exist")
            for write in self.tape.writes(value):
                if value.step < write < self.place or (write == value.step and not value.op):
                    raise Miss("an operand is changed in place along the way")

    def _refuse_changed_results(self) -> None:
        stages, last = self.match.stages, max(self.own_steps)
        for value in set().union(*stages.values()):
            for write in self.tape.writes(value):
                if value in stages["sum"]:  # M may be changed afterwards
                    harmless = write in self.own_steps or write > last
                else:
                    harmless = write in self.own_steps and write < self.place
                if not harmless:
                    raise Miss("a step's result is changed in place")

    def _refuse_interruptions(self) -> None:
        end = self.match.product.step
        if any(min(self.own_steps) < i < end for i in self.tape.opaque):
            raise Miss("an operation that cannot be looked into runs along the way")
        if len({self.tape.modes[i] for i in {*self.own_steps, self.place} if i <= end}) > 1:
            raise Miss("grad mode or autocast changes along the way")

    def _refuse_the_plain_route(self) -> None:
        h = self.match.h.value.tensor.to(self.match.dtype)
        if (route := routes.choose("auto", Inputs(h=h), NO_LAYERS)).name == routes.PLAIN:
            raise Miss(route.reason)

    def _nodes_of_sizes(self) -> dict[Any, fx.Node]:
        """The graph's inputs that give the symbolic sizes which the call needs."""
        sizes = {
            symbolic(size): node
            for node in self.tape.nodes
            if node.op == "placeholder"
            and isinstance(size := node.meta.get("example_value"), torch.SymInt)
        }
        involved = *call.operands(self.match).values(), self.match.m
        needed = {
            symbol for seen in involved for axis in seen.axes for symbol in axis.size.free_symbols
        }
        if not needed <= sizes.keys():
            raise Miss("a size depends on the data")
        return {symbol: node for symbol, node in sizes.items() if symbol in needed}

    def apply(self, graph: fx.Graph, replaced: dict[fx.Node, fx.Node], precision: str) -> None:
        """`replaced` holds what earlier rewrites did, as one pooling may feed the next."""
        _, want_a, want_s = self.wanted
        function = call.replacement(self.match, list(self.sizes), want_a, want_s, precision)
        nodes = [replaced.get(value.node, value.node) for value in self.operands]  # type: ignore[arg-type]
        new: dict[fx.Node, fx.Node] = {}
        with graph.inserting_before(self.tape.nodes[self.place]):
            results = graph.call_function(function, (*nodes, *self.sizes.values()))
            for i, end in enumerate(self.ends):
                if self.wanted[i] and end is not None:
                    new[end] = graph.call_function(operator.getitem, (results, i))
                    new[end].meta = dict(end.meta)
        # The views and the masking that follow A and S are done again, on the new ones.
        again = {"sum", *(["attention"] * self.wanted[1]), *(["scores"] * self.wanted[2])}
        last = max([results, *new.values()])
        for node in sorted(self.stage):
            if (
                node in new
                or self.stage[node] not in again
                or not new.keys() & node.all_input_nodes
            ):
                continue
            if self.stage[node] == "sum" and node < self.ends[0]:  # type: ignore[operator]
                continue
            with graph.inserting_after(max(last, node)):
                new[node] = graph.node_copy(node, lambda n: new.get(n, n))
            last = new[node] if node < last else last
        for node, substitute in new.items():
            for user in list(node.users):
                if user not in self.stage and user > results and _reads(self.tape, user, node):
                    user.replace_input_with(node, substitute)
        replaced |= new
