"""Deciding whether one call can stand for a match's nodes, and putting it there."""

import sympy
import torch
from torch import fx

from .._ops.pool import routes
from .._ops.pool.types import NO_LAYERS, Inputs
from . import region, replacement, torch_private
from .aten_trace import AtenTrace, Value, target_name
from .axes import PRODUCTS, NoMatch, view_source
from .match import Match
from .views import ViewBuilder, memory_order

_QUERIES = {"size", "numel", "dim", "getattr", "sym_size.int"}
_TEMPLATES = {"full_like", "ones_like", "zeros_like", "new_full", "new_ones", "new_zeros"}
_AS_OTHER = {"expand_as", "view_as", "reshape_as", "type_as", "to"}


def asks_for_size(node: fx.Node) -> bool:
    return target_name(node) in _QUERIES


def reads(trace: AtenTrace, user: fx.Node, node: fx.Node) -> bool:
    """Whether it takes the node's numbers, and not just its shape or dtype."""
    name, result = target_name(user), trace.result.get(user)
    if asks_for_size(user) and result is None:
        return False
    if result and view_source(result) is trace.result[node]:  # as in s.mT.shape
        return any(reads(trace, later, user) for later in user.users)
    first = bool(user.args) and user.args[0] is node
    return not (first if name in _TEMPLATES else name in _AS_OTHER and not first)


class Rewrite:
    """Constructing it raises NoMatch if anything else in the graph would notice the change."""

    def __init__(self, match: Match) -> None:
        self.match, self.trace, self.stages = match, match.trace, match.stages
        self.step = {node: i for i, node in enumerate(self.trace.nodes)}
        self.shared: list[fx.Node] = []  # those before the scores, if the model keeps them
        self._assign_stages()
        self.scorer_alone = region.why_scorer_alone(match, bool(self.used & {"scores", "masking"}))
        if self.scorer_alone:
            self._stop_at_the_scores()
        elif "hidden" in self.used or match.values.value in match.stages["hidden"]:
            self.shared = [node for node, name in self.stage.items() if name == "hidden"]
            self._refuse_costly_or_unsafe_sharing()
            self._assign_stages(but="hidden")
            match.split = True
        self.own_steps = {self.step[node] for node in self.stage}
        self.results = {  # that the call has to give
            name: labeled
            for name, labeled in {"sum": match.m, "attention": match.a, "scores": match.s}.items()
            if name in self.used or name == self.last_stage
        }
        self.operands = replacement.operands(match, bool(self.scorer_alone))

        self._refuse_results_inside_other_operations()
        self._refuse_other_uses()
        self._refuse_results_with_gaps()
        self._refuse_late_or_changed_operands()
        self._refuse_changed_results()
        self._refuse_interruptions()
        self._refuse_the_plain_route()
        self._refuse_sizes_from_data()

    @property
    def last_stage(self) -> str:
        return "scores" if self.scorer_alone else "sum"

    def _stop_at_the_scores(self) -> None:
        """To skip padding the call waits for the mask, and so do the steps between."""
        match = self.match
        self.stages = {name: match.stages[name] for name in ("hidden", "scores")}
        self._assign_stages()
        mask = match.mask.tensor.value if match.mask and region.ignores_padding(match) else None
        if mask is None or not self._is_ready(mask) or self._is_changed(mask):
            match.mask, self.stages["scores"] = None, {match.s.value}
            self._assign_stages()
        if "hidden" in self.used or match.values.value in match.stages["hidden"]:
            raise NoMatch(f"the hidden layer is used elsewhere too, and {self.scorer_alone}")

    def _assign_stages(self, but: str = "") -> None:
        self.stage = {
            node: name
            for name, values in self.stages.items()
            for node, value in self.trace.result.items()
            if value in values and name != but and node not in self.trace.observers
        }
        # In-place steps, such as masked_fill_, change what a reader of an earlier node sees.
        self.readers = {node: self._readers_of(node) for node in self.stage}
        self.used = {self.stage[node] for node, readers in self.readers.items() if readers}
        results = [node for node, name in self.stage.items() if name != "hidden"]
        read_at = [self.step[reader] for node in results for reader in self.readers[node]]
        self.place = min([self.match.product.step, *read_at])  # the step before which the call goes

    def _readers_of(self, node: fx.Node) -> list[fx.Node]:
        others = [user for user in node.users if user not in self.stage]
        return [user for user in others if reads(self.trace, user, node)]

    def _reads_unfinished_scores(self) -> bool:
        layers = self.match.stages["hidden"] | {self.match.s.value}
        last = max(value.step for value in layers if value.op in PRODUCTS)
        hidden = [node for node, name in self.stage.items() if name == "hidden"]
        return any(self.readers[node] for node in hidden if self.step[node] >= last)

    def _refuse_costly_or_unsafe_sharing(self) -> None:
        """On the split route the kernel does the activation and the second layer once more."""
        if self._reads_unfinished_scores():
            raise NoMatch(
                "the scores are used elsewhere before their bias, so they would be made twice; "
                "use the final scores there"
            )
        if self.match.keep < 1:
            raise NoMatch(
                "the hidden layer is used elsewhere too, and the kernel draws other dropout"
            )
        read = [self.trace.result[node] for node in self.shared if self.readers[node]]
        if any(map(self.trace.writes, read)):
            raise NoMatch("the hidden layer is used elsewhere too, and is changed in place")

    def _refuse_results_inside_other_operations(self) -> None:
        if any(labeled.value.node is None for labeled in self.results.values()):
            raise NoMatch("the softmax is part of a larger operation")

    def _refuse_other_uses(self) -> None:
        match = self.match
        if "exponentials" in self.used:
            raise NoMatch("a step of the hand-written softmax is used elsewhere too")
        for node, readers in self.readers.items():
            before_m = self.stage[node] == "sum" and self.trace.result[node] is not match.m.value
            if readers and before_m:
                raise NoMatch(
                    "its product with the tokens, or with a mask, is used beyond its sum; "
                    "a mask has to come before the softmax"
                )

    def _refuse_results_with_gaps(self) -> None:
        for labeled in self.results.values():
            memory_order(labeled.value)

    def _is_ready(self, value: Value) -> bool:
        node = value.node
        return node is not None and node not in self.stage and self.step[node] < self.place

    def _is_changed(self, value: Value) -> bool:
        """Before the call, in its numbers or in its place in the autograd graph."""
        trace = self.trace
        autograd_mutators = [
            self.step[node] for node in trace.observers_of(value) if node in trace.autograd_mutators
        ]
        return any(
            value.step < step < self.place or (step == value.step and not value.op)
            for step in trace.writes(value)
        ) or any(value.step < step < self.place for step in autograd_mutators)

    def _refuse_late_or_changed_operands(self) -> None:
        for value, _ in self.operands.values():
            if not self._is_ready(value):
                raise NoMatch(
                    "the attention or the scores are used before the other operands exist"
                )
            if self._is_changed(value):
                raise NoMatch("an operand is changed in place along the way")
            if self._is_changed_later(value) and self._is_saved(value):
                raise NoMatch("an operand that backward reads is changed in place")

    def _refuse_changed_results(self) -> None:
        last = self.place - 1 if self.scorer_alone else max(self.own_steps)
        of_result = [w for value in self.stages[self.last_stage] for w in self.trace.writes(value)]
        afterwards = {write for write in of_result if write > last}  # which is harmless
        for name, values in self.stages.items():
            for write in {write for value in values for write in self.trace.writes(value)}:
                own = write in self.own_steps and (write < self.place or name == "sum")
                if not own and write not in afterwards:
                    raise NoMatch("a step's result is changed in place")

    def _refuse_interruptions(self) -> None:
        end = self.place if self.scorer_alone else self.match.product.step
        if any(min(self.own_steps) < i < end for i in self.trace.opaque):
            raise NoMatch("an operation that cannot be looked into runs along the way")
        if len({self.trace.modes[i] for i in {*self.own_steps, self.place} if i <= end}) > 1:
            raise NoMatch("grad mode or autocast changes along the way")

    def _refuse_the_plain_route(self) -> None:
        """Our plain PyTorch would be no faster than the model's own."""
        match = self.match
        sizes = [sympy.Mul(*(axis.size for axis in axes)) for axes in (match.r, match.da)]
        known = all(size.is_number for size in sizes)
        w2 = torch.empty([int(size) for size in sizes], device="meta") if known else None
        x = Inputs(h=match.h.value.tensor.to(match.dtype), w2=w2)
        if (route := routes.choose("auto", x, NO_LAYERS)).name == routes.PLAIN:
            raise NoMatch(route.reason)

    def _refuse_sizes_from_data(self) -> None:
        axes = [
            axis
            for labeled in (*self.operands.values(), *self.results.values())
            for axis in labeled.axes
        ]
        if not {s for axis in axes for s in axis.size.free_symbols} <= self.trace.sizes.keys():
            raise NoMatch("a size depends on the data")

    def _is_saved(self, operand: Value) -> bool:
        """For backward, by the model's own steps."""
        storage = torch_private.storage_id(operand.tensor)
        return any(storage in self.trace.saved[step] for step in self.own_steps)

    def _is_changed_later(self, operand: Value) -> bool:
        return any(write >= self.place for write in self.trace.writes(operand))

    def _needs_a_copy(self, operand: Value) -> bool:
        """The kernel's backward reads every operand. The model's may have read a copy, or none."""
        if not self.results[self.last_stage].value.requires_grad or self._is_saved(operand):
            return False
        outside = self.trace.is_input(operand) or bool(self.trace.observers_of(operand))
        return outside or self._is_changed_later(operand)

    def apply(self, graph: fx.Graph, replaced: dict[fx.Node, fx.Node], precision: str) -> None:
        """`replaced` holds what earlier rewrites did, as one pooling may feed the next."""
        copied = {
            name for name, labeled in self.operands.items() if self._needs_a_copy(labeled.value)
        }
        with graph.inserting_before(self.trace.nodes[self.place]):
            views = ViewBuilder(graph, self.trace.sizes)
            new = replacement.write(
                self.match, views, replaced, self.operands, copied, self.results, precision
            )
        first = last = max(new.values())
        # The views that follow the results are made again, of the new ones.
        for node in sorted(self.stage):
            result = self.results.get(self.stage[node])
            if result is None or node in new or node < result.value.node:  # type: ignore[operator]
                continue
            if new.keys() & node.all_input_nodes:
                with graph.inserting_after(max(last, node)):
                    new[node] = graph.node_copy(node, lambda n: new.get(n, n))
                last = new[node] if node < last else last
        for node, substitute in new.items():
            for user in list(node.users):
                if user not in self.stage and user > first and reads(self.trace, user, node):
                    user.replace_input_with(node, substitute)
        replaced |= new
