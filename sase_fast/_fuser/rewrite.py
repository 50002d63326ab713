"""Deciding whether one call can stand for a match's nodes, and putting it there."""

import operator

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
        self.match, tape = match, match.tape
        step = {node: i for i, node in enumerate(tape.nodes)}
        self.stage = {
            node: name
            for name in ("hidden", "scores", "attention", "sum")
            for node, value in tape.result.items()
            if value in match.stages[name]
        }
        self.readers = {
            node: [
                user for user in node.users if user not in self.stage and _reads(tape, user, node)
            ]
            for node in self.stage
        }
        self.ends = [seen.value.node for seen in (match.m, match.a, match.s)]
        if None in self.ends:
            raise Miss("the softmax is part of a larger operation")
        # In-place steps, such as masked_fill_, change what a reader of an earlier node sees.
        used = {self.stage[node] for node, readers in self.readers.items() if readers}
        if "hidden" in used or match.values.value in match.stages["hidden"]:
            raise Miss("the hidden layer, or scores before their bias or scale, are used elsewhere")
        for node, readers in self.readers.items():
            if readers and self.stage[node] == "sum" and tape.result[node] is not match.m.value:
                raise Miss("the weighted tokens are used elsewhere too")
        self.wanted = True, "attention" in used, "scores" in used
        for seen, wanted in zip((match.m, match.a, match.s), self.wanted, strict=True):
            if wanted:
                call.memory_order(seen)

        own = {step[node] for node in self.stage}
        first_reader = min(
            (step[r] for readers in self.readers.values() for r in readers), default=len(step)
        )
        place = min(first_reader, match.product.step)
        self.place = tape.nodes[place]
        self.operands = [seen.value for seen in call.operands(match).values()]
        for value in self.operands:
            if value.node is None or value.node in self.stage or step[value.node] >= place:
                raise Miss("the attention or the scores are used before the other operands exist")
            if any(
                value.step < i < place or (i == value.step and not value.op)
                for i in tape.writes(value)
            ):
                raise Miss("an operand is changed in place along the way")
        for value in set().union(*match.stages.values()):
            late = value in match.stages["sum"]  # M may be changed afterwards
            if any(
                (i not in own and not (late and i > max(own))) or (i >= place and not late)
                for i in tape.writes(value)
            ):
                raise Miss("a step's result is changed in place")
        if any(min(own) < i < match.product.step for i in tape.opaque):
            raise Miss("an operation that cannot be looked into runs along the way")
        if len({tape.modes[i] for i in {*own, place} if i <= match.product.step}) > 1:
            raise Miss("grad mode or autocast changes along the way")
        route = routes.choose("auto", Inputs(h=match.h.value.tensor.to(match.dtype)), NO_LAYERS)
        if route.name == routes.PLAIN:
            raise Miss(route.reason)

        sizes = {
            symbolic(size): node
            for node in tape.nodes
            if node.op == "placeholder"
            and isinstance(size := node.meta.get("example_value"), torch.SymInt)
        }
        involved = *call.operands(match).values(), match.m
        needed = {
            symbol for seen in involved for axis in seen.axes for symbol in axis.size.free_symbols
        }
        if not needed <= sizes.keys():
            raise Miss("a size depends on the data")
        self.sizes = {symbol: node for symbol, node in sizes.items() if symbol in needed}

    def apply(self, graph: fx.Graph, replaced: dict[fx.Node, fx.Node], precision: str) -> None:
        """`replaced` holds what earlier rewrites did, as one pooling may feed the next."""
        _, want_a, want_s = self.wanted
        function = call.replacement(self.match, list(self.sizes), want_a, want_s, precision)
        nodes = [replaced.get(value.node, value.node) for value in self.operands]  # type: ignore[arg-type]
        new: dict[fx.Node, fx.Node] = {}
        with graph.inserting_before(self.place):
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
                if (
                    user not in self.stage
                    and user > results
                    and _reads(self.match.tape, user, node)
                ):
                    user.replace_input_with(node, substitute)
        replaced |= new
