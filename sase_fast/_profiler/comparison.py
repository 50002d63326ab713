"""`compare`: whether a user's whole model is the same when it is fused, and what it gains."""

import math
import statistics
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from .._core.torch_private import allows_tf32
from .._fuser import Pooler, torch_private
from .._fuser.report import poolers_of
from .._fuser.restore import empty_compile_cache
from .._fuser.timing_backend import PoolingTimer
from . import agreement
from .model_step import ModelStep
from .timing import InterleavedTimer, format_seconds

BACKENDS = "sase_fast_eager", "sase_fast"
ROUNDS, MIN_ROUNDS, ENOUGH_SECONDS = 11, 3, 30
SHARE_SECONDS = 0.3  # at least, for measuring the poolings' share
_WORST_SHOWN = 3
_INFINITE = (
    "an error of inf is a NaN, a zero or a shape that only one side has; "
    "eager gives NaN for a sequence with no real token under -inf, and the fused model zeros"
)


@dataclass(frozen=True)
class Comparison:
    agrees: bool
    speedup: float  # eager's time divided by the fused model's
    poolers: list[Pooler]
    errors: dict[str, float]  # relative, of each output and gradient; the largest first
    share: float  # of eager's time, that the fused poolings take there
    eager_seconds: float
    train: bool

    @property
    def most_gain(self) -> float:
        """The speed-up if those poolings took no time at all."""
        return 1 / (1 - self.share)

    def __str__(self) -> str:
        worst = [f"{error:.1e} in {name}" for name, error in self.errors.items()][:_WORST_SHOWN]
        mode = "training" if self.train else "inference"
        times = f"where eager takes {format_seconds(self.eager_seconds)}"
        lines = [
            f"{'agrees with' if self.agrees else 'DIFFERS from'} eager; "
            f"largest relative errors: {', '.join(worst)}",
            f"speed-up {self.speedup:.2f}× in {mode}, {times}",
            f"pooling takes {self.share:.0%} of eager's time, so fusing it can gain at most "
            f"{self.most_gain:.2f}×"
            if any(pooler.fused for pooler in self.poolers)
            else "no pooling was fused",
        ]
        if math.inf in self.errors.values():
            lines.append(_INFINITE)
        if self.share and self.speedup > self.most_gain:
            lines.append("the gain beyond that is noise, or comes from other steps")
        return "\n".join([*lines, *map(str, self.poolers)])


class _PoolingTime(NamedTuple):
    share: float
    dtypes: set[torch.dtype]


def _time_the_pooling(step: ModelStep, device: torch.device) -> _PoolingTime:
    """Both times come from the same runs, so the machine's drift cancels."""
    wait = InterleavedTimer(device).wait
    shares: list[float] = []
    pooling_timer = PoolingTimer(wait)
    with empty_compile_cache(), step.isolated():
        timed = torch.compile(step.model, backend=pooling_timer.backend())
        step.run(timed, first=True)
        began = time.perf_counter()
        while len(shares) < MIN_ROUNDS or time.perf_counter() < began + SHARE_SECONDS:
            wait()
            pooling_timer.seconds, start = 0.0, time.perf_counter()
            step.run(timed)
            wait()
            shares.append(pooling_timer.seconds / (time.perf_counter() - start))
    return _PoolingTime(statistics.median(shares), pooling_timer.dtypes)


def _check(step: ModelStep, backend: str, rounded: bool) -> tuple[bool, dict[str, float]]:
    """Without dropout, as the kernel makes other draws than torch does."""
    with empty_compile_cache(), torch_private.without_dropout():
        with torch.compiler.set_stance("force_eager"):
            eager_outputs, eager_gradients = step.results(step.model)
        outputs, gradients = step.results(torch.compile(step.model, backend=backend))
    results = [*eager_outputs.values(), *eager_gradients.values()]
    rounded |= any(t.is_floating_point() and t.itemsize < 4 for t in results)
    limits = agreement.ROUNDED if rounded else agreement.FULL
    of_outputs = agreement.output_errors(outputs, eager_outputs)
    of_gradients = agreement.gradient_errors(gradients, eager_gradients, limits)
    agrees = all(error <= limits.output for error in of_outputs.values())
    agrees &= all(error <= limits.gradient for error in of_gradients.values())
    return agrees, dict(sorted((of_outputs | of_gradients).items(), key=lambda item: -item[1]))


def _time_both(step: ModelStep, backend: str, device: torch.device) -> InterleavedTimer:
    timer = InterleavedTimer(device)
    with empty_compile_cache(), step.isolated():
        forwards = {"eager": step.model, "fused": torch.compile(step.model, backend=backend)}
        for name, forward in forwards.items():
            step.run(forward, first=True)
            timer.add(name, partial(step.run, forward))
        began = time.perf_counter()
        for i in range(ROUNDS):
            if i < MIN_ROUNDS or time.perf_counter() < began + ENOUGH_SECONDS:
                for name in forwards:
                    timer.sample(name)
    return timer


def compare(
    model: Any, *inputs: Any, train: bool = False, backend: str = "sase_fast_eager", **kwargs: Any
) -> Comparison:
    """Runs ``model(*inputs, **kwargs)`` eagerly and fused, checks the results, and times both.

    With ``train=True`` the model is in training mode, and backward is checked and timed too. Its
    weights, gradients, buffers and modes and the random state are left as they were.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, expected one of: {', '.join(BACKENDS)}")
    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}, expected a module or a function")
    step = ModelStep(torch_private.unwrapped(model), inputs, kwargs, train)
    device = next((t.device for t in step.known.values() if t.is_cuda), torch.device("cpu"))

    with step.isolated():
        poolers = poolers_of(step.model, step.inputs, step.keywords)
    pooling = _time_the_pooling(step, device)
    rounded = bool(pooling.dtypes - {torch.float32}) or (device.type == "cuda" and allows_tf32())
    agrees, errors = _check(step, backend, rounded)
    timer = _time_both(step, backend, device)
    return Comparison(
        agrees=agrees,
        speedup=timer.ratio("eager", "fused"),
        poolers=poolers,
        errors=errors,
        share=pooling.share,
        eager_seconds=statistics.median(timer.samples["eager"]),
        train=train,
    )
