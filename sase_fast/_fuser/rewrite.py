"""Deciding whether one call can stand for a match's nodes, and putting it there."""

from contextlib import suppress

import sympy
import torch
from torch import fx

from .._ops.pool import routes
from .._ops.pool.types import NO_LAYERS, Inputs
from . import replacement, torch_private
from .aten_trace import Value
from .axes import NoMatch
from .match import Match
from .region import Region, largest_region, reads, with_sum
from .views import ViewBuilder, memory_order


class Rewrite:
    """Constructing it raises NoMatch if anything else in the graph would notice the change."""

    def __init__(self, match: Match, region: Region | None = None) -> None:
        self.match, self.trace, self.region = match, match.trace, region or largest_region(match)
        self.operands = replacement.operands(self.region)

        self._refuse_results_inside_other_operations()
        self._refuse_other_uses()
        self._refuse_results_with_gaps()
        self._refuse_late_or_changed_operands()
        self._refuse_changed_results()
        self._refuse_interruptions()
        self._refuse_the_plain_route()
        self._refuse_sizes_from_data()

    @property
    def nodes(self) -> set[fx.Node]:
        """Those that it replaces."""
        return {*self.region.nodes, *(self.region.sum.nodes if self.region.sum else ())}

    def with_its_sum(self) -> "Rewrite":
        """The same, but a scorer's call makes M too if it can. Only for graphs that run eagerly."""
        match = self.match
        with suppress(NoMatch):
            if self.region.scorer_alone and (region := with_sum(self.region)):
                # The kernel skips the steps from S to M, so they must pass a whole fusion's checks.
                Rewrite(match, Region(match, match.stages, match.mask))
                return Rewrite(match, region)
        return self

    def _refuse_results_inside_other_operations(self) -> None:
        if any(labeled.value.node is None for labeled in self.region.results.values()):
            raise NoMatch("the softmax is part of a larger operation")

    def _refuse_other_uses(self) -> None:
        region, match = self.region, self.match
        if "exponentials" in region.stages_read:
            raise NoMatch("a step of the hand-written softmax is used elsewhere too")
        for node, readers in region.readers.items():
            before_m = region.nodes[node] == "sum" and self.trace.result[node] is not match.m.value
            if readers and before_m:
                raise NoMatch(
                    "its product with the tokens, or with a mask, is used beyond its sum; "
                    "a mask has to come before the softmax"
                )

    def _refuse_results_with_gaps(self) -> None:
        for labeled in self.region.results.values():
            memory_order(labeled.value)

    def _refuse_late_or_changed_operands(self) -> None:
        for value, _ in self.operands.values():
            if not self.region.exists_before_call(value):
                raise NoMatch(
                    "the attention or the scores are used before the other operands exist"
                )
            if self.region.changes_before_call(value):
                raise NoMatch("an operand is changed in place along the way")
            if self._is_changed_later(value) and self._is_saved(value):
                raise NoMatch("an operand that backward reads is changed in place")

    def _refuse_changed_results(self) -> None:
        region = self.region
        last = region.place - 1 if region.scorer_alone else max(region.steps)
        of_result = [
            w for value in region.stages[region.last_stage] for w in self.trace.writes(value)
        ]
        afterwards = {write for write in of_result if write > last}  # which is harmless
        if self.trace.is_observed(region.results[region.last_stage].value):
            # But not under no_grad: a view then gets a new node, which its earlier uses bypass.
            afterwards = {write for write in afterwards if self.trace.modes[write][0]}
        for name, values in region.stages.items():
            for write in {write for value in values for write in self.trace.writes(value)}:
                own = write in region.steps and (write < region.place or name == "sum")
                if not own and write not in afterwards:
                    raise NoMatch("a step's result is changed in place")

    def _refuse_interruptions(self) -> None:
        region = self.region
        end = region.place if region.scorer_alone else self.match.product.step
        if any(min(region.steps) < i < end for i in self.trace.opaque):
            raise NoMatch("an operation that cannot be looked into runs along the way")
        if len({self.trace.modes[i] for i in {*region.steps, region.place} if i <= end}) > 1:
            raise NoMatch("grad mode or autocast changes along the way")

    def _refuse_the_plain_route(self) -> None:
        """Our plain PyTorch would be no faster than the model's own."""
        match = self.match
        sizes = [sympy.Mul(*(axis.size for axis in axes)) for axes in (match.r, match.da, match.d)]
        r, da, d = (int(size) if size.is_number else 0 for size in sizes)
        w2 = torch.empty(r, da, device="meta") if r and da else None
        x = Inputs(h=match.h.value.tensor.to(match.dtype), w2=w2)
        if (route := routes.choose("auto", x, NO_LAYERS)).name == routes.PLAIN:
            raise NoMatch(route.reason)
        if routes.many_hops_for_amx(x.h, r, d, da):
            raise NoMatch(routes.PLAIN_16.reason)

    def _refuse_sizes_from_data(self) -> None:
        tensors = *self.operands.values(), *self.region.results.values()
        axes = [axis for tensor in tensors for axis in tensor.axes]
        if not {s for axis in axes for s in axis.size.free_symbols} <= self.trace.sizes.keys():
            raise NoMatch("a size depends on the data")

    def _is_saved(self, operand: Value) -> bool:
        """For backward, by the model's own steps."""
        storage = torch_private.storage_id(operand.tensor)
        return any(storage in self.trace.saved[step] for step in self.region.steps)

    def _is_changed_later(self, operand: Value) -> bool:
        return any(write >= self.region.place for write in self.trace.writes(operand))

    def _needs_a_copy(self, operand: Value) -> bool:
        """The kernel's backward reads every operand. The model's may have read a copy, or none."""
        result = self.region.results[self.region.last_stage].value
        if not result.requires_grad or self._is_saved(operand):
            return False
        outside = self.trace.is_input(operand) or bool(self.trace.observers_of(operand))
        return outside or self._is_changed_later(operand)

    def apply(self, graph: fx.Graph, replaced: dict[fx.Node, fx.Node], precision: str) -> None:
        """`replaced` holds what earlier rewrites did, as one pooling may feed the next."""
        region = self.region
        copied = {name for name, (value, _) in self.operands.items() if self._needs_a_copy(value)}
        with graph.inserting_before(self.trace.nodes[region.place]):
            views = ViewBuilder(graph, self.trace.sizes)
            written = replacement.write(region, views, replaced, self.operands, copied, precision)
        for part, new in written:
            self._substitute(graph, part, new)
            replaced |= new

    def _substitute(self, graph: fx.Graph, region: Region, new: dict[fx.Node, fx.Node]) -> None:
        first = last = max(new.values())
        # The views that follow the results are made again, of the new ones.
        for node in sorted(region.nodes):
            result = region.results.get(region.nodes[node])
            if result is None or node in new or node < result.value.node:  # type: ignore[operator]
                continue
            if new.keys() & node.all_input_nodes:
                with graph.inserting_after(max(last, node)):
                    new[node] = graph.node_copy(node, lambda n: new.get(n, n))
                last = new[node] if node < last else last
        for node, substitute in new.items():
            for user in list(node.users):
                if user not in region.nodes and user > first and reads(self.trace, user, node):
                    user.replace_input_with(node, substitute)
