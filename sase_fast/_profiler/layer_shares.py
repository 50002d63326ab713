"""Each layer's share of an eager step, and whether it was sped up."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from .._core.layers import first_hooked
from .._fuser import Pooler
from .._fuser.eager_parts import INPUT_LAYER, POOLING, SCORER, Part, first_layer_of
from .._fuser.eager_trace import EagerTrace, Step
from .._fuser.report import place_of
from .._optimize import plan
from .._optimize.capture import NOT_MATCHED
from .._optimize.dispatch import OUR_LAYERS
from .._optimize.recurrent import REPLACED
from .._optimize.watch import STATE
from .model_step import ModelStep

SECONDS = 0.5  # at least, of traced runs
MIN_SHARE = 0.05  # of a layer that is not ours to speed up, for it to be listed
_OUT_OF_SCOPE = "it stays PyTorch's"
_NEEDS_OPTIMIZE = "the compile backends fuse only poolings; sase_fast.optimize does more"
_NEVER_RAN = "it runs under activation checkpointing, a global hook or a tracer"


@dataclass(frozen=True)
class Layer:
    name: str  # the module's path in the model
    kind: str  # its class, or "input layer", "pooling" or a part of one, such as "scorer"
    share: float  # of eager's time
    sped_up: bool
    reason: str | None  # why not

    def __str__(self) -> str:
        verdict = "sped up" if self.sped_up else f"left alone: {self.reason}"
        return f"{self.share:4.0%}  {self.name} ({self.kind}): {verdict}"


class _Entry(NamedTuple):
    name: str
    kind: str
    steps: set[Step]
    reason: str | None


def eager_steps(step: ModelStep, wait: Callable[[], None]) -> list[Step]:
    """Those of the run that took the median time."""
    runs: list[list[Step]] = []
    with step.isolated(), torch.compiler.set_stance("force_eager"):
        step.run(step.root, first=True)
        began = time.perf_counter()
        while not runs or time.perf_counter() < began + SECONDS:
            with EagerTrace(wait) as trace:
                step.run(step.root)
            runs.append([each for each in trace.steps if step.root in each.modules])
    return sorted(runs, key=_seconds)[len(runs) // 2]


def _seconds(steps: list[Step] | set[Step]) -> float:
    return sum(step.seconds for step in steps)


class LayerReport:
    """Make it while the model is as it was timed: optimised, or else for a compile backend."""

    def __init__(
        self, model: ModelStep, steps: list[Step], poolers: list[Pooler], optimized: bool
    ) -> None:
        root = self._root = model.root
        self._steps, self._optimized = steps, optimized
        with torch.compiler.set_stance("force_eager"), EagerTrace() as trace:
            model.run(root, first=True)
        self._ran_the_kernel = {
            id(m) for s in trace.steps if s.op == "recurrent" for m in s.modules
        }
        self._poolers = {(pooler.file, pooler.line): pooler for pooler in poolers}
        self._names = {id(module): name or "the model" for name, module in root.named_modules()}
        self._entries = list(self._of_parts())
        taken = {step for entry in self._entries for step in entry.steps}
        self._entries += self._of_modules([step for step in steps if step not in taken])

    def _pooler(self, part: Part) -> Pooler | None:
        return self._poolers.get(place_of(part.detection)) if part.detection else None

    def _why_not_compiled(self, part: Part) -> str | None:
        if part.kind == INPUT_LAYER:
            return _NEEDS_OPTIMIZE
        if (pooler := self._pooler(part)) is None:
            return NOT_MATCHED
        return pooler.reason or (pooler.scorer_alone if part.kind == POOLING else None)

    def _why_not_optimized(self, verdict: plan.Verdict) -> str | None:
        part, owner = verdict.part, verdict.owner
        if verdict.reason:
            return verdict.reason
        around = [self._root, *part.first_layers[0].modules]
        captures = {
            module: capture
            for module in around
            if STATE in vars(module) and (capture := vars(module)[STATE].captures[module.training])
        }
        if any(capture.fused & part.keys for capture in captures.values()):
            return None
        if (hooked := first_hooked(owner)) is not None:
            return f"{self._names[id(hooked)]} has a hook or a replaced forward"
        own = captures.get(owner)
        if own is None or not (own.given_up or own.calls):
            return _NEVER_RAN
        if own.given_up not in (None, NOT_MATCHED):
            return str(own.given_up)
        return (part.kind != INPUT_LAYER and self._why_not_compiled(part)) or NOT_MATCHED

    def _of_parts(self) -> Iterator[_Entry]:
        verdicts = plan.verdicts(self._root, self._steps)
        scorers = {v.part.detection: v for v in verdicts if v.part.kind == SCORER}

        def entry(verdict: plan.Verdict) -> _Entry:
            part = verdict.part
            name = self._names[id(verdict.owner)]
            if part.kind == INPUT_LAYER:
                name = self._name_of(part.first_layers[0])
            elif part.kind == POOLING and part.detection:
                name += f", at {place_of(part.detection)}"
            why = (
                self._why_not_optimized(verdict)
                if self._optimized
                else self._why_not_compiled(part)
            )
            return _Entry(name, part.kind, part.steps, why)

        for verdict in verdicts:
            whole, scorer = entry(verdict), scorers.get(verdict.part.detection)
            if whole.kind == POOLING and whole.reason and scorer:
                first = entry(scorer._replace(part=first_layer_of(scorer.part)))
                for fused, rest in (
                    (entry(scorer), "softmax and sum"),
                    (first, "rest of the pooling"),
                ):
                    if not fused.reason:
                        yield fused
                        whole = whole._replace(kind=rest, steps=whole.steps - fused.steps)
                        break
            if whole.kind != SCORER:
                yield whole

    def _module_of(self, step: Step) -> nn.Module:
        """The innermost, but one of ours counts as a whole."""
        own = [module for module in step.modules if id(module) in self._names]
        return next((module for module in own if isinstance(module, OUR_LAYERS)), own[-1])

    def _name_of(self, step: Step) -> str:
        return self._names[id(self._module_of(step))]

    def _why_not_replaced(self, module: nn.Module) -> str | None:
        if isinstance(module, OUR_LAYERS) and REPLACED not in vars(module):
            return "it is sase-fast's already"
        if not isinstance(module, nn.LSTM | nn.GRU):
            return _OUT_OF_SCOPE
        if not self._optimized:
            return _NEEDS_OPTIMIZE
        if id(module) in self._ran_the_kernel:
            return None
        weight = next(module.parameters())
        if not weight.is_cpu or weight.dtype == torch.float64 or module.proj_size:
            return "the kernel takes no GPU, float64 or proj_size"
        return "it is a subclass or a wrapper that we cannot reach; derive it from ours instead"

    def _of_modules(self, steps: list[Step]) -> Iterator[_Entry]:
        by_module: dict[nn.Module, set[Step]] = defaultdict(set)
        for step in steps:
            by_module[self._module_of(step)].add(step)
        rest: set[Step] = set()
        total = _seconds(self._steps)
        for module, own in by_module.items():
            large = _seconds(own) >= MIN_SHARE * total
            if isinstance(module, (*OUR_LAYERS, nn.RNNBase)) or (
                large and not [*module.children()]
            ):
                name, kind = self._names[id(module)], type(module).__name__
                yield _Entry(name, kind, own, self._why_not_replaced(module))
            else:
                rest |= own
        yield _Entry("all else", "other operations", rest, _OUT_OF_SCOPE)

    def layers(self) -> list[Layer]:
        """The largest share first. A layer that is called several times is listed once."""
        merged: dict[tuple[str, str, str | None], set[Step]] = defaultdict(set)
        for entry in self._entries:
            merged[entry.name, entry.kind, entry.reason] |= entry.steps
        total = _seconds(self._steps) or 1
        found = [
            Layer(name, kind, _seconds(steps) / total, reason is None, reason)
            for (name, kind, reason), steps in merged.items()
            if steps
        ]
        return sorted(found, key=lambda layer: -layer.share)

    def _sped_up(self) -> set[Step]:
        return {step for entry in self._entries if entry.reason is None for step in entry.steps}

    @property
    def share(self) -> float:
        """Of all that was sped up."""
        return _seconds(self._sped_up()) / (_seconds(self._steps) or 1)

    @property
    def has_16_bits(self) -> bool:
        return any(step.dtype in (torch.bfloat16, torch.float16) for step in self._sped_up())
