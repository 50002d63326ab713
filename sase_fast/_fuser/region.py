"""Which of a match's nodes the fused call replaces, and where in the graph that call goes."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import fx

from .aten_trace import AtenTrace, Value, target_name
from .axes import PRODUCTS, Labeled, NoMatch, view_source
from .masks import Mask
from .match import Match
from .scorer_alone import ignores_padding, kernel_has_the_same_attention, why_scorer_alone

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


@dataclass(frozen=True)
class Region:
    """It describes the graph as it was traced, so each property is read before any edit."""

    match: Match
    stages: dict[str, set[Value]]  # those of the match that the call computes
    mask: Mask | None  # if the call applies it
    scorer_alone: str | None = None  # why the model keeps its own softmax
    split: bool = False  # the model keeps its projection, as it uses that elsewhere too
    shared: tuple[fx.Node, ...] = ()  # the nodes of the hidden layer, in that case
    sum: "Region | None" = None  # after a scorer alone, if the call makes M too: weighted_sum.py

    @property
    def last_stage(self) -> str:
        return "scores" if self.scorer_alone else "sum"

    @cached_property
    def nodes(self) -> dict[fx.Node, str]:
        """Those that are replaced, each with its stage."""
        trace = self.match.trace
        return {
            node: name
            for name, values in self.stages.items()
            if not (self.split and name == "hidden")
            for node, value in trace.result.items()
            if value in values and node not in trace.observers
        }

    @cached_property
    def steps(self) -> set[int]:
        return {self.match.trace.step_of[node] for node in self.nodes}

    @cached_property
    def readers(self) -> dict[fx.Node, list[fx.Node]]:
        """For each of its nodes, those outside that read it."""
        trace, inside = self.match.trace, self.nodes
        return {
            node: [user for user in node.users if user not in inside and reads(trace, user, node)]
            for node in inside
        }

    @cached_property
    def stages_read(self) -> set[str]:
        return {self.nodes[node] for node, readers in self.readers.items() if readers}

    @cached_property
    def results(self) -> dict[str, Labeled]:
        """What the call has to give, by stage."""
        match, needed = self.match, {*self.stages_read, self.last_stage}
        results = {"sum": match.m, "attention": match.a, "scores": match.s}
        return {name: result for name, result in results.items() if name in needed}

    @cached_property
    def place(self) -> int:
        """The step before which the call goes."""
        results = [node for node, name in self.nodes.items() if name != "hidden"]
        read_at = [self.match.trace.step_of[r] for node in results for r in self.readers[node]]
        return min([self.match.product.step, *read_at])

    def exists_before_call(self, value: Value) -> bool:
        node, step_of = value.node, self.match.trace.step_of
        return node is not None and node not in self.nodes and step_of[node] < self.place

    def changes_before_call(self, value: Value) -> bool:
        """In its numbers, or in its place in the autograd graph."""
        trace = self.match.trace
        writes, mutators = trace.writes(value), trace.autograd_mutators
        changes = [trace.step_of[node] for node in trace.observers_of(value) if node in mutators]
        overwritten = value.step in writes and not value.op
        return overwritten or any(value.step < step < self.place for step in writes + changes)


def _hidden_layer_is_used(region: Region) -> bool:
    match = region.match
    return "hidden" in region.stages_read or match.values.value in match.stages["hidden"]


def _scorer(match: Match, reason: str) -> Region:
    """To skip padding the call waits for the mask, and so do the steps between."""
    stages = {name: match.stages[name] for name in ("hidden", "scores")}
    region = Region(match, stages, match.mask, reason)
    mask = match.mask.tensor.value if match.mask and ignores_padding(match) else None
    if mask is None or not region.exists_before_call(mask) or region.changes_before_call(mask):
        region = Region(match, stages | {"scores": {match.s.value}}, None, reason)
    if _hidden_layer_is_used(region):
        raise NoMatch(f"the hidden layer is used elsewhere too, and {reason}")
    return region


def with_sum(scorer: Region) -> Region | None:
    """If M can come from the scorer's call too, and that spares a second gradient of h."""
    match, trace = scorer.match, scorer.match.trace
    if not kernel_has_the_same_attention(match, scorer.mask is not None) or not match.pools_h:
        return None
    a, h, m = match.root(match.a_in_sum), match.h.value, match.m.value
    if not h.tensor.is_cpu:  # the host has to look at the scores
        return None
    if trace.autograd_mutators or not all(v.requires_grad for v in (a.value, h, m)):
        return None
    if set(a.axes) != {*match.batch, *match.r, *match.n}:  # an expanded A has a larger gradient
        return None
    the_sum = Region(match, {"sum": match.stages["sum"]}, None)
    if not the_sum.exists_before_call(a.value) or any(w >= scorer.place for w in trace.writes(h)):
        return None
    return replace(scorer, sum=the_sum)


def _after_projection(whole: Region) -> Region:
    """The split route, on which the kernel does the activation and the second layer once more."""
    match, trace = whole.match, whole.match.trace
    shared = tuple(node for node, name in whole.nodes.items() if name == "hidden")
    read = [node for node in shared if whole.readers[node]]
    layers = match.stages["hidden"] | {match.s.value}
    second_layer = max(value.step for value in layers if value.op in PRODUCTS)
    if any(trace.step_of[node] >= second_layer for node in read):
        raise NoMatch(
            "the scores are used elsewhere before their bias, so they would be made twice; "
            "use the final scores there"
        )
    if match.keep_probability < 1:
        raise NoMatch("the hidden layer is used elsewhere too, and the kernel draws other dropout")
    if any(trace.writes(trace.result[node]) for node in read):
        raise NoMatch("the hidden layer is used elsewhere too, and is changed in place")
    return replace(whole, split=True, shared=shared)


def largest_region(match: Match) -> Region:
    """The whole pooling, or else all but its projection, or else the scorer alone."""
    whole = Region(match, match.stages, match.mask)
    if reason := why_scorer_alone(match, bool(whole.stages_read & {"scores", "masking"})):
        return _scorer(match, reason)
    return _after_projection(whole) if _hidden_layer_is_used(whole) else whole
