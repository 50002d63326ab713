"""A call that is large enough to matter: it is traced eagerly, or it runs its module's capture."""

import math
import threading
import warnings
from typing import Any

import torch
from torch import nn

from .._core import layers, torch_private
from .._fuser.eager_trace import EagerTrace, call_as_module
from .._fuser.torch_private import may_be_recomputed
from .._ops.linear.module import FusedLinear
from .._ops.pool.module import StructuredSelfAttention
from .._ops.recurrent.module import GRU, LSTM
from . import plan, watch
from .capture import PATIENCE, Capture, Forward
from .watch import STATE, Watch

NOTHING = "sase_fast.optimize found nothing to speed up"
OUR_LAYERS = LSTM, GRU, StructuredSelfAttention, FusedLinear
_tracing = threading.Lock()  # torch.compiler's stance is the whole process's


def _must_run_as_it_is() -> bool:
    """A checkpoint's second run has to repeat its first, draws and saved tensors included."""
    return (
        torch_private.needs_dispatcher(or_profiles=False)
        or torch_private.fx_tracing()
        or torch_private.forward_mode()
        or torch_private.has_global_hooks()
        or may_be_recomputed()
    )


def _install(choice: plan.Choice, size: int, precision: str) -> Capture | None:
    module = choice.module
    state = vars(module).get(STATE) or watch.install(module, precision, traces=False)
    if state is None:
        return None
    capture: Capture | None = state.captures[module.training]
    if capture is None or capture.keys != choice.keys:
        capture = state.captures[module.training] = Capture(choice, precision)
        state.update(module.training, capture_from=size * choice.growth, trace_from=math.inf)
    return capture


def _say_if_nothing_gains(
    model: nn.Module, verdicts: list[plan.Verdict], captures: list[Capture]
) -> None:
    """Now, or when the last capture gives up."""
    name = type(model).__name__

    def check() -> None:
        nearest = sorted(verdicts, key=lambda verdict: verdict.growth)
        reasons = [capture.given_up for capture in captures] or [v.reason for v in nearest]
        if all(capture.given_up for capture in captures):
            why = "it has no LSTM or GRU, and no attention pooling"
            why += f" that would gain, as {reasons[0]}" if reasons else ""
            warnings.warn(f"{NOTHING} in this {name}: {why}", RuntimeWarning, stacklevel=2)

    if not any(isinstance(module, OUR_LAYERS) for module in model.modules()):
        for capture in captures:
            capture.on_giving_up = check
        check()


def _choose_captures(state: Watch, size: int, root: nn.Module, trace: EagerTrace) -> None:
    sizes = trace.input_sizes
    for module in root.modules():  # those that ran need no trace of their own
        inner = vars(module).get(STATE)
        if inner and module is not root and id(module) in sizes and not any(inner.captures):
            watch.remove(module)
    verdicts = plan.verdicts(root, trace.steps)
    made = [_install(c, sizes[id(c.module)], state.precision) for c in plan.choices(verdicts)]

    state.traced_calls[root.training] += 1
    unused = any(isinstance(m, nn.Linear) and id(m) not in sizes for m in root.modules())
    if unused and not verdicts and state.traced_calls[root.training] < PATIENCE:
        return  # the next call may take the branch that has the pooling
    # A part that is too small now gets another look, at an input that is large enough for it.
    # An empty or tiny batch tells little of that size.
    growths = [min(max(v.growth, 2), 64) for v in verdicts if 1 < v.growth < math.inf]
    state.update(root.training, trace_from=max(size, 1) * min(growths, default=math.inf))
    if state.may_warn:
        state.may_warn = False
        _say_if_nothing_gains(root, verdicts, [capture for capture in made if capture])


@torch.compiler.disable
def dispatch(
    state: Watch, size: int, module: nn.Module, forward: Forward, args: Any, kwargs: Any
) -> Any:
    training = module.training
    if _must_run_as_it_is():
        return forward(module, *args, **kwargs)
    if size >= state.trace_from[training] and _tracing.acquire(blocking=False):
        try:
            with torch.compiler.set_stance("force_eager"), EagerTrace() as trace:
                result = call_as_module(module, forward, args, kwargs)
            _choose_captures(state, size, module, trace)
            return result
        finally:
            _tracing.release()

    capture = state.captures[training]
    if capture is not None and capture.given_up:
        state.update(training, capture_from=math.inf)
    # A hook has to see what it would in eager, and Dynamo would compile again for each new one.
    if size < state.capture_from[training] or layers.first_hooked(module) is not None:
        return forward(module, *args, **kwargs)
    return capture(module, forward, args, kwargs)
