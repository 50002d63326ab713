"""Choosing the modules to capture, from one eager call. It goes by work, and never by a timing.

Each part goes to the innermost module that holds all of it. Those nest: if Dynamo gives up on a
pooling's module, the capture of the scorer's module inside it still runs.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from types import CodeType
from typing import NamedTuple

import torch
from torch import nn

from .._fuser.eager_detect import PER_CHANNEL
from .._fuser.eager_parts import INPUT_LAYER, POOLING, Key, Part, parts_of
from .._fuser.eager_trace import Step
from . import watch

# The multiply-adds, for each thread, that repay a captured call's guards and Python.
MIN_WORK = 1 << 24
MIN_GPU_WORK = 1 << 36  # likewise, for a whole GPU: a few milliseconds of an H100
MIN_SHARE = 0.02  # of the captured module's multiply-adds
MAX_CALLS = 500  # of torch's functions in that module. Dynamo would unroll a loop over the tokens.


class Verdict(NamedTuple):
    part: Part
    owner: nn.Module
    growth: float  # of the input, from which on it repays a capture: at most 1 if it does now
    reason: str | None  # why it is not captured
    outer: nn.Module | None = None  # a module around the owner that is captured too


@dataclass
class Choice:
    """What one module's capture is to fuse."""

    module: nn.Module
    growth: float = math.inf
    keys: set[Key] = field(default_factory=set)
    functions: set[CodeType] = field(default_factory=set)  # on the way to those parts


def _holders(root: nn.Module, steps: Iterable[Step]) -> list[nn.Module]:
    """The modules whose calls hold all of these steps, outermost first."""
    own, found = set(map(id, root.modules())), [root]
    for modules in zip(*(step.modules for step in steps), strict=False):
        if any(module is not modules[0] for module in modules):
            break
        if id(modules[0]) in own and watch.can_watch(modules[0]):
            found.append(modules[0])
    return found


def _why_not_in(module: nn.Module, steps: list[Step], part: Part) -> str | None:
    run = _one_call(steps, module, part)
    if part.work < MIN_SHARE * sum(step.work for step in run):
        return "it is too small a share of its module's work to repay capturing all of that"
    if any(written is module for step in run for written in step.written_inputs):
        return "its module changes its input in place, so a failed capture could not be undone"
    if sum(1 for _ in groupby(run, lambda step: step.frames)) > MAX_CALLS:
        return "its module makes too many calls to be captured; give it a module of its own"
    return None


def _judge(root: nn.Module, steps: list[Step], part: Part) -> Verdict:
    *around, owner = _holders(root, part.steps)
    found = part.detection
    unmatched = found and found.unmatched
    if unmatched and (part.kind == POOLING or unmatched == PER_CHANNEL):
        return Verdict(part, owner, math.inf, unmatched)
    if not part.first_layers:
        return Verdict(part, owner, math.inf, "its activation does not follow a linear layer")
    on_cpu = part.first_layers[0].on_cpu
    if part.kind == INPUT_LAYER and not on_cpu:
        return Verdict(part, owner, math.inf, "its kernel is for CPUs")
    growth = (MIN_WORK * torch.get_num_threads() if on_cpu else MIN_GPU_WORK) / max(part.work, 1)
    if growth > 1:
        return Verdict(
            part, owner, growth, "it is too small to repay the capture, at this input size"
        )
    if reason := _why_not_in(owner, steps, part):
        return Verdict(part, owner, math.inf, reason)
    # The owner may return an attention that its callers ignore. With many hops, that costs much.
    large_sum = part.kind == POOLING and found and found.total and 4 * found.total.work > part.work
    outer = (module for module in around if large_sum and not _why_not_in(module, steps, part))
    return Verdict(part, owner, growth, None, next(outer, None))


def _one_call(steps: list[Step], owner: nn.Module, part: Part) -> list[Step]:
    """The owner's steps around the part."""
    first = min(step.number for step in part.steps)
    runs = groupby(steps, lambda step: any(module is owner for module in step.modules))
    return next(run for run in (list(run) for _, run in runs) if run[-1].number >= first)


def verdicts(root: nn.Module, steps: list[Step]) -> list[Verdict]:
    return [_judge(root, steps, part) for part in parts_of(steps)]


def choices(found: list[Verdict]) -> list[Choice]:
    """A capture also fuses the parts of the modules inside it, which Dynamo inlines."""
    accepted = [verdict for verdict in found if verdict.reason is None]
    modules = [m for verdict in accepted for m in (verdict.owner, verdict.outer) if m is not None]
    chosen = {id(module): Choice(module) for module in modules}
    for choice in chosen.values():
        inside = set(map(id, choice.module.modules()))
        for part, owner, growth, *_ in accepted:
            if id(owner) in inside:
                choice.keys |= part.keys
                choice.growth = min(choice.growth, growth)
                choice.functions |= {frame.code for step in part.steps for frame in step.frames}
    return list(chosen.values())
