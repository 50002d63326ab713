"""The two backends: each fuses a graph's poolings, and has the rest compiled or run as it is."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import fx

from .._core import checks
from . import partition, softmax, torch_private
from .aten_trace import AtenTrace, Value
from .axes import NoMatch
from .deferred_layers import with_eager_layers
from .erase import erase_replaced
from .match import NO_VALUES, Match, weighted_sums
from .nothing_found import warning_if_nothing_fused
from .rewrite import Rewrite


@dataclass(frozen=True)
class Pooler:  # pickles name this module
    """A softmax that would be fused, or a near miss."""

    fused: bool
    file: str
    line: int
    source: str
    sizes: dict[str, int]  # B, n, d, da, r and dv; empty for a near miss
    reason: str | None  # why it is left alone
    scorer_alone: str | None = None  # why the model keeps its own softmax

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        verdict = f"fused, {sizes}" if self.fused else f"left alone: {self.reason}"
        verdict += f"; the scorer alone, as {self.scorer_alone}" if self.scorer_alone else ""
        return f"{self.file}:{self.line}: {verdict}\n    {self.source}"


def verdicts(trace: AtenTrace, eager: bool = False) -> Iterator[tuple[Value, Rewrite | str]]:
    """Each softmax, with its rewrite or why it has none. With `eager`, no compiler follows."""
    taken: set[fx.Node] = set()
    # Dynamo has run such a step on its examples, which then no longer show what has a gradient.
    changed = {id(t) for node in trace.autograd_mutators for t in trace.observers[node]}
    inputs = [value for node, value in trace.result.items() if node.op == "placeholder"]
    unreliable = any(id(value.tensor) in changed for value in inputs)
    for value in filter(softmax.is_candidate, trace.values):
        reasons = []
        for product in weighted_sums(value):
            try:
                if unreliable:
                    raise NoMatch("an input of the captured graph is detached or hooked in it")
                rewrite = Rewrite(Match(trace, value, product))
                rewrite = rewrite.with_its_sum() if eager else rewrite
                if taken & rewrite.nodes:
                    raise NoMatch("it shares its scores with a pooling that is fused")
                taken |= rewrite.nodes
                yield value, rewrite
                break
            except NoMatch as no_match:
                reasons.append(str(no_match))
        else:
            reasons.sort(key=NO_VALUES.__eq__)  # the penalty's product says least
            yield value, [*reasons, "its result does not go straight into a weighted sum"][0]


def rewrites_of(trace: AtenTrace, eager: bool) -> list[Rewrite]:
    return [found for _, found in verdicts(trace, eager) if isinstance(found, Rewrite)]


def apply(trace: AtenTrace, rewrites: list[Rewrite], precision: str) -> None:
    graph = trace.module.graph
    replaced: dict[fx.Node, fx.Node] = {}
    for rewrite in rewrites:
        rewrite.apply(graph, replaced, precision)
    erase_replaced(graph, trace, rewrites)
    graph.lint()
    trace.module.recompile()


def fuse(whole: AtenTrace, precision: str, eager: bool) -> bool:
    """Edits the graph and its checkpointed subgraphs. False if they have no pooling to fuse."""
    edited = False
    for trace in whole.with_subgraphs():
        rewrites = rewrites_of(trace, eager)
        edited |= bool(rewrites)
        apply(trace, rewrites, precision)
    return edited


def _precision(options: dict[str, Any]) -> str:
    precision: str = options.pop("precision", "auto")
    checks.known_precision(precision)
    return precision


@with_eager_layers
def compile_graph(
    module: fx.GraphModule,
    inputs: list[Any],
    mode: str | None = None,
    options: Any = None,
    name: str | None = None,  # torch.compile's own, for its logs
) -> Any:
    """``torch.compile(model, backend="sase_fast")``. All options but "precision" are Inductor's."""
    options = dict(options or {})
    precision, trace = _precision(options), AtenTrace(module)
    inductor = partial(torch_private.inductor, mode=mode, options=options)
    # Fusing gives no returned tensor a new use, so a graph that needs no cut is traced only once.
    needs_cuts, edited = partition.needs_cuts(trace), fuse(trace, precision, eager=False)
    if needs_cuts:
        run = partition.compiled(AtenTrace(module) if edited else trace, inputs, inductor)
    else:
        run = inductor(module, inputs)
    return warning_if_nothing_fused(run, edited)


@with_eager_layers
def run_graph(
    module: fx.GraphModule,
    inputs: list[Any],
    mode: str | None = None,
    options: Any = None,
    name: str | None = None,  # torch.compile's own, for its logs
) -> Any:
    """``torch.compile(model, backend="sase_fast_eager")``."""
    options = dict(options or {})
    precision = _precision(options)
    if options or mode not in (None, "default"):
        given = f"the option {next(iter(options))!r}" if options else f"mode={mode!r}"
        raise ValueError(f'got {given}, which is for Inductor; it needs backend="sase_fast"')
    edited = fuse(AtenTrace(module), precision, eager=True)
    return warning_if_nothing_fused(torch_private.as_eager(module), edited)
