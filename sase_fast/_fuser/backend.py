"""The entry points: compile a graph, or report on a model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx

from .._api import checks
from . import _torch
from .axes import Miss
from .match import Match, weighted_sums
from .recurrent import resumes_after_recurrent_layers
from .rewrite import Rewrite
from .tape import Tape, Value


@dataclass(frozen=True)
class Pooler:
    """A softmax that would be fused, or a near miss."""

    fused: bool
    file: str
    line: int
    source: str
    sizes: dict[str, int]  # B, n, d, da, r and dv; empty for a near miss
    reason: str | None  # why it is left alone

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        verdict = f"fused, {sizes}" if self.fused else f"left alone: {self.reason}"
        return f"{self.file}:{self.line}: {verdict}\n    {self.source}"


def _follows(value: Value, ops: Sequence[str], depth: int = 16) -> bool:
    level = {value}
    for _ in range(depth):
        level = {source for v in level for source in v.inputs if source.op != "_softmax"}
        if any(v.op in ops for v in level):
            return True
    return False


def _candidates(tape: Tape) -> Iterator[tuple[Value, Rewrite | str]]:
    taken: set[fx.Node] = set()
    for softmax in (value for value in tape.values if value.op == "_softmax"):
        reasons = []
        for product in weighted_sums(softmax):
            try:
                rewrite = Rewrite(Match(tape, softmax, product))
                if taken & rewrite.stage.keys():
                    raise Miss("it shares its scores with a pooling that is fused")
                taken |= rewrite.stage.keys()
                yield softmax, rewrite
                break
            except Miss as miss:
                reasons.append(str(miss))
        else:  # other attention and a classifier's softmax are no near misses
            if _follows(softmax, ("tanh", "relu", "gelu", "silu") if reasons else ("tanh",)):
                yield (
                    softmax,
                    reasons[0]
                    if reasons
                    else "its result does not go straight into a weighted sum",
                )


def fuse(module: fx.GraphModule, precision: str = "auto") -> int:
    """Edits the graph, and returns how many poolings it replaced."""
    rewrites = [found for _, found in _candidates(Tape(module)) if isinstance(found, Rewrite)]
    replaced: dict[fx.Node, fx.Node] = {}
    for rewrite in rewrites:
        rewrite.apply(module.graph, replaced, precision)
    old = {node for rewrite in rewrites for node in rewrite.stage}
    for node in sorted(old, reverse=True):
        if not node.users:
            module.graph.erase_node(node)
    module.graph.lint()
    module.recompile()
    return len(rewrites)


@resumes_after_recurrent_layers
def compile_graph(
    module: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: Any = None
) -> Any:
    """``torch.compile(model, backend="sase_fast")``. All options but "precision" are Inductor's."""
    options = dict(options or {})
    precision = options.pop("precision", "auto")
    checks.known_precision(precision)
    fuse(module, precision)
    return _torch.inductor(module, inputs, mode, options)


def _report(tape: Tape, softmax: Value, found: Rewrite | str) -> Pooler:
    trace = tape.nodes[softmax.step].meta.get("stack_trace") or ""
    frames = re.findall(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(.*))?', trace)
    outside = [f for f in frames if not Path(f[0]).is_relative_to(Path(torch.__file__).parent)]
    file, line, source = (outside or frames or [("unknown", 0, "")])[-1]
    if isinstance(found, str):
        return Pooler(False, file, int(line), source, {}, found)
    k = found.match
    groups = {"B": k.batch, "n": k.n, "d": k.d, "da": k.da, "r": k.r, "dv": k.dv}
    hints = {
        symbol: _torch.example_size(node.meta["example_value"])
        for symbol, node in found.sizes.items()
    }
    sizes = {
        name: int(sympy.Mul(*(axis.size for axis in axes)).subs(hints))
        for name, axes in groups.items()
    }
    return Pooler(True, file, int(line), source, sizes, None)


def find_poolers(model: Any, *example_inputs: Any, **keywords: Any) -> list[Pooler]:
    """Reports what ``torch.compile(model, backend="sase_fast")`` would fuse, and the near misses.

    It runs the model once, then restores its buffers and the random state. It also empties
    torch.compile's in-memory cache, so that its own tracing counts against no recompile limit.
    """
    found: list[Pooler] = []

    @resumes_after_recurrent_layers
    def inspect(module: fx.GraphModule, _: list[Any]) -> Any:
        tape = Tape(module)
        found.extend(_report(tape, *candidate) for candidate in _candidates(tape))
        return module.forward

    buffers = model.buffers() if isinstance(model, torch.nn.Module) else ()
    saved = [(t, t.clone()) for t in buffers if not torch.nn.parameter.is_lazy(t)]
    torch.compiler.reset()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            torch.compile(model, backend=inspect, dynamic=False)(*example_inputs, **keywords)
    finally:
        torch.compiler.reset()
        for buffer, before in saved:
            buffer.data.copy_(before)
    return found
