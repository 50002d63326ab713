"""`find_poolers`: what would be fused, and the true cause for each pooling that would not."""

import linecache
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from . import failures, torch_private
from .aten_trace import AtenTrace, Value
from .axes import PRODUCTS
from .backend import Pooler, verdicts
from .deferred_layers import has_eager_layers, with_eager_layers
from .eager_detect import ACTIVATIONS, Detection, PoolingDetector
from .eager_trace import EagerTrace
from .restore import call_with_copied_containers, empty_compile_cache, modules_of, saved_state
from .rewrite import Rewrite

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]
_ALREADY_COMPILED = (
    "the model is already compiled in place by another backend, which wins over any later one; "
    'compile it once, with backend="sase_fast_eager"'
)
_CHECKPOINTED = (
    "activation checkpointing covers only a part of it; "
    "checkpoint all of it, from the first layer to the weighted sum, or none"
)


class Place(NamedTuple):
    file: str
    line: int

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}, `{self.source}`"


def _users_place(frames: Iterable[Any]) -> Place:
    """The innermost in the user's own code. Each frame starts with its file and line."""
    places = [Place(frame[0], int(frame[1])) for frame in frames]
    own = [p for p in places if not any(map(Path(p.file).is_relative_to, _LIBRARIES))]
    return (own or places or [Place("unknown", 0)])[-1]


def place_of(detection: Detection) -> Place:
    return _users_place((code.co_filename, line) for code, line in detection.softmax.frames)


def _left_alone(place: Place, reason: str) -> Pooler:
    return Pooler(False, place.file, place.line, place.source, {}, reason)


def _fused(place: Place, rewrite: Rewrite) -> Pooler:
    match = rewrite.match
    groups = {
        "B": match.batch,
        "n": match.n,
        "d": match.d,
        "da": match.da,
        "r": match.r,
        "dv": match.dv,
    }
    hints = {
        symbol: torch_private.example_size(node.meta["example_value"])
        for symbol, node in rewrite.trace.sizes.items()
    }
    sizes = {
        name: int(sympy.Mul(*(axis.size for axis in axes)).subs(hints))
        for name, axes in groups.items()
    }
    return Pooler(
        True, place.file, place.line, place.source, sizes, None, rewrite.region.scorer_alone
    )


def _is_pooled(softmax: Value) -> bool:
    """Whether it is multiplied by anything but itself, as it is in the penalty."""
    later, level = {softmax}, {softmax}
    while level := {user for value in level for user in value.users} - later:
        later |= level
    return any(value.op in {*PRODUCTS, "mul"} and set(value.inputs) - later for value in later)


def _meets_a_checkpoint(trace: AtenTrace, softmax: Value, later: bool) -> bool:
    """Among the nodes that take its result, or else those that lead to it."""
    visited: set[fx.Node] = set()
    level = {trace.nodes[softmax.step]}
    while level := {n for x in level for n in (x.users if later else x.all_input_nodes)} - visited:
        visited |= level
    return any(
        torch_private.checkpointed_subgraph(trace.module, node) is not None for node in visited
    )


def _why_uncaptured(detection: Detection) -> str | None:
    for code, _ in reversed(detection.softmax.frames):
        for file, function, line, cause in torch_private.skipped_frames():
            if file == code.co_filename and function == code.co_name:
                what = "the recurrent layer" if "recurrent layer" in cause else "the graph break"
                return (
                    f"Dynamo runs {function}() eagerly, as it cannot resume inside a loop "
                    f"or block after {what} at {Place(file, line)}; "
                    "move that loop or block, or else the pooling, into a function of its own"
                )
    return None


class _Report:
    def __init__(self, detections: list[Detection]) -> None:
        self.detected = {place_of(detection): detection for detection in detections}
        self.found: list[Pooler] = []

    def add(self, module: fx.GraphModule) -> None:
        for trace in AtenTrace(module).with_subgraphs():
            for softmax, verdict in verdicts(trace):
                stack = trace.nodes[softmax.step].meta.get("stack_trace") or ""
                place = _users_place(re.findall(r'File "(.*)", line (\d+), in ', stack))
                if isinstance(verdict, Rewrite):
                    self.found.append(_fused(place, verdict))
                elif place in self.detected and not self.detected[place].unmatched:
                    cut = self._why_cut(module, trace, softmax, self.detected[place])
                    self.found.append(_left_alone(place, cut or verdict))

    def _why_cut(
        self, module: fx.GraphModule, trace: AtenTrace, softmax: Value, detection: Detection
    ) -> str | None:
        """The eager run had an activation before it and a product after it. This graph may not."""
        has_start = softmax.depends_on(ACTIVATIONS)
        if has_start and _is_pooled(softmax):
            return None
        if trace.module is not module or _meets_a_checkpoint(trace, softmax, later=has_start):
            return _CHECKPOINTED
        earlier, own = torch_private.graph_breaks_around(module)
        if (stack := own if has_start else earlier) is None:
            return _why_uncaptured(detection)
        return (
            f"a graph break at {_users_place(stack)} cuts it in two; "
            "remove that step, or move it before the first layer or after the weighted sum"
        )

    def poolers(self, failure: str | None = None) -> list[Pooler]:
        judged = {(pooler.file, pooler.line) for pooler in self.found}
        elsewhere = (
            "Dynamo does not capture this code; take it out of any torch.compiler.disable, "
            "TorchScript, vmap or other torch.compile, or see TORCH_LOGS=graph_breaks"
        )
        return self.found + [
            _left_alone(place, found.unmatched or failure or _why_uncaptured(found) or elsewhere)
            for place, found in self.detected.items()
            if place not in judged
        ]


def poolers_of(model: Any, inputs: Any, keywords: dict[str, Any]) -> list[Pooler]:
    """As if no part of the model were compiled yet."""
    with torch_private.not_compiled_in_place(modules_of(model, inputs, keywords)):
        with (
            saved_state(model, inputs, keywords),
            torch.compiler.set_stance("force_eager"),
            EagerTrace() as trace,
        ):
            call_with_copied_containers(model, inputs, keywords)
        report = _Report(PoolingDetector(trace.steps).detections)

        @with_eager_layers
        def inspect(module: fx.GraphModule, _: list[Any]) -> Any:
            report.add(module)
            return torch_private.as_eager(module)

        with saved_state(model, inputs, keywords), empty_compile_cache():
            torch_private.forget_graph_breaks()
            compiled = torch.compile(model, backend=inspect, dynamic=False)
            try:
                call_with_copied_containers(compiled, inputs, keywords)
            except Exception as error:  # which the eager run did not raise
                report.found.clear()
                return report.poolers(failures.describe(error))
            return report.poolers()


def find_poolers(model: Any, *example_inputs: Any, **keywords: Any) -> list[Pooler]:
    """Reports what either of the compile backends would fuse, and every near miss.

    It runs the model twice, and restores its weights, its buffers and the random state. It also
    empties torch.compile's in-memory cache, so that its tracing counts against no recompile limit.
    """
    found = poolers_of(torch_private.unwrapped(model), example_inputs, keywords)
    backends = torch_private.backends_in_place(torch_private.unwrapped(model))
    if not backends or any(map(has_eager_layers, backends)):
        return found
    return [
        replace(p, fused=False, sizes={}, reason=_ALREADY_COMPILED, scorer_alone=None)
        if p.fused
        else p
        for p in found
    ]
