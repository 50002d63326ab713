"""Deciding whether one call can stand for a match's nodes, and putting it there."""

import sympy
import torch
from torch import fx

from .._op import routes
from .._terms.inputs import NO_LAYERS, Inputs
from . import replacement
from .arrange import Arranger, memory_order
from .axes import PRODUCTS, Miss, Seen, view_source
from .match import Match
from .tape import Tape, target_name

_QUERIES = {"size", "numel", "dim", "getattr", "sym_size.int"}
_TEMPLATES = {"full_like", "ones_like", "zeros_like", "new_full", "new_ones", "new_zeros"}
_AS_OTHER = {"expand_as", "view_as", "reshape_as", "type_as", "to"}


def asks_for_size(node: fx.Node) -> bool:
    return target_name(node) in _QUERIES


def reads(tape: Tape, user: fx.Node, node: fx.Node) -> bool:
    """Whether it takes the node's numbers, and not just its shape or dtype."""
    name, result = target_name(user), tape.result.get(user)
    if asks_for_size(user) and result is None:
        return False
    if result and view_source(result) is tape.result[node]:  # as in s.mT.shape
        return any(reads(tape, later, user) for later in user.users)
    first = bool(user.args) and user.args[0] is node
    return not (first if name in _TEMPLATES else name in _AS_OTHER and not first)


class Rewrite:
    """Constructing it raises Miss if anything else in the graph would notice the change."""

    def __init__(self, match: Match) -> None:
        self.match, self.tape = match, match.tape
        self.step = {node: i for i, node in enumerate(self.tape.nodes)}
        self.shared: list[fx.Node] = []  # those before the scores, if the model keeps them
        self._assign_stages("hidden")
        if self._reads_unfinished_scores():
            match.unscale_scores()
            self._assign_stages("hidden")
        if "hidden" in self.used or match.values.value in match.stages["hidden"]:
            self.shared = [node for node, name in self.stage.items() if name == "hidden"]
            self._refuse_costly_or_unsafe_sharing()
            self._assign_stages()
            match.split = True
        self.own_steps = {self.step[node] for node in self.stage}
        self.ends = [seen.value.node for seen in (match.m, match.a, match.s)]
        self.wanted = True, "attention" in self.used, "scores" in self.used
        temperatures = [by for by, _ in match.temperatures if isinstance(by, Seen)]
        self.operands = [*replacement.operands(match).values(), *temperatures]
        read_at = [self.step[reader] for readers in self.readers.values() for reader in readers]
        self.place = min([match.product.step, *read_at])  # the step before which the call goes

        self._refuse_results_inside_other_operations()
        self._refuse_other_uses()
        self._refuse_results_with_gaps()
        self._refuse_late_or_changed_operands()
        self._refuse_changed_results()
        self._refuse_interruptions()
        self._refuse_the_plain_route()
        self._refuse_sizes_from_data()

    def _assign_stages(self, *earlier: str) -> None:
        self.stage = {
            node: name
            for name in (*earlier, "scores", "exponentials", "attention", "sum")
            for node, value in self.tape.result.items()
            if value in self.match.stages[name]
        }
        # In-place steps, such as masked_fill_, change what a reader of an earlier node sees.
        self.readers = {node: self._readers_of(node) for node in self.stage}
        self.used = {self.stage[node] for node, readers in self.readers.items() if readers}

    def _readers_of(self, node: fx.Node) -> list[fx.Node]:
        others = [user for user in node.users if user not in self.stage]
        return [user for user in others if reads(self.tape, user, node)]

    def _reads_unfinished_scores(self) -> bool:
        last = max(value.step for value in self.match.stages["hidden"] if value.op in PRODUCTS)
        hidden = [node for node, name in self.stage.items() if name == "hidden"]
        return any(self.readers[node] for node in hidden if self.step[node] >= last)

    def _refuse_costly_or_unsafe_sharing(self) -> None:
        """On the split route the kernel does the activation and the second layer once more."""
        if self._reads_unfinished_scores():
            raise Miss(
                "the scores are used elsewhere before their bias or a factor, so they would be "
                "made twice; use the final scores there"
            )
        if self.match.keep < 1:
            raise Miss("the hidden layer is used elsewhere too, and the kernel draws other dropout")
        read = [self.tape.result[node] for node in self.shared if self.readers[node]]
        if any(map(self.tape.writes, read)):
            raise Miss("the hidden layer is used elsewhere too, and is changed in place")

    def _refuse_results_inside_other_operations(self) -> None:
        if None in self.ends:
            raise Miss("the softmax is part of a larger operation")

    def _refuse_other_uses(self) -> None:
        match = self.match
        if "exponentials" in self.used:
            raise Miss("a step of the hand-written softmax is used elsewhere too")
        for node, readers in self.readers.items():
            before_m = self.stage[node] == "sum" and self.tape.result[node] is not match.m.value
            if readers and before_m:
                raise Miss(
                    "its product with the tokens, or with a mask, is used beyond its sum; "
                    "a mask has to come before the softmax"
                )

    def _refuse_results_with_gaps(self) -> None:
        match = self.match
        for seen, wanted in zip((match.m, match.a, match.s), self.wanted, strict=True):
            if wanted:
                memory_order(seen.value)

    def _refuse_late_or_changed_operands(self) -> None:
        numbers = [by for by, _ in self.match.temperatures if isinstance(by, fx.Node)]
        if any(self.step[node] >= self.place for node in numbers):
            raise Miss("the scores are used before their temperature exists; work that out first")
        for value, _ in self.operands:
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
        """Our plain PyTorch would be no faster than the model's own."""
        match = self.match
        sizes = [sympy.Mul(*(axis.size for axis in axes)) for axes in (match.r, match.da)]
        known = all(size.is_number for size in sizes)
        w2 = torch.empty([int(size) for size in sizes], device="meta") if known else None
        x = Inputs(h=match.h.value.tensor.to(match.dtype), w2=w2)
        if (route := routes.choose("auto", x, NO_LAYERS)).name == routes.PLAIN:
            raise Miss(route.reason)

    def _refuse_sizes_from_data(self) -> None:
        axes = [axis for seen in (*self.operands, self.match.m) for axis in seen.axes]
        if not {s for axis in axes for s in axis.size.free_symbols} <= self.tape.sizes.keys():
            raise Miss("a size depends on the data")

    def apply(self, graph: fx.Graph, replaced: dict[fx.Node, fx.Node], precision: str) -> None:
        """`replaced` holds what earlier rewrites did, as one pooling may feed the next."""
        _, want_a, want_s = self.wanted
        with graph.inserting_before(self.tape.nodes[self.place]):
            arrange = Arranger(graph, self.tape.sizes)
            results = replacement.write(self.match, arrange, replaced, want_a, want_s, precision)
        new = {old: node for old, node in zip(self.ends, results, strict=True) if old and node}
        first = last = max(new.values())
        # The views and the masking that follow A and S are done again, on the new ones.
        again = {"sum", *(["attention"] * self.wanted[1]), *(["scores"] * self.wanted[2])}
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
                if user not in self.stage and user > first and reads(self.tape, user, node):
                    user.replace_input_with(node, substitute)
        replaced |= new
