"""`compare`: whether a user's whole model is the same when it is fused, and what it gains."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from .._core import checks
from .._core.torch_private import allows_tf32
from .._fuser import Pooler, failures, torch_private
from .._fuser.report import poolers_of
from .._fuser.restore import empty_compile_cache
from .._optimize import capture, optimize, snapshot, undo
from . import agreement
from .layer_shares import Layer, LayerReport, eager_steps
from .model_step import ModelStep
from .timing import InterleavedTimer, format_seconds

BACKENDS = "sase_fast_eager", "sase_fast"
ROUNDS, MIN_ROUNDS, ENOUGH_SECONDS = 11, 3, 30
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
    share: float  # of eager's time, that the layers which were sped up take there
    eager_seconds: float
    train: bool
    layers: list[Layer] = field(default_factory=list)  # the largest share first
    backend: str | None = None  # None for `optimize`

    @property
    def most_gain(self) -> float:
        """The speed-up if those layers took no time at all."""
        return 1 / (1 - self.share) if self.share < 1 else math.inf

    def __str__(self) -> str:
        worst = [f"{error:.1e} in {name}" for name, error in self.errors.items()][:_WORST_SHOWN]
        mode = "training" if self.train else "inference"
        times = f"where eager takes {format_seconds(self.eager_seconds)}"
        lines = [
            f"{'agrees with' if self.agrees else 'DIFFERS from'} eager; "
            f"largest relative errors: {', '.join(worst)}",
            f"speed-up {self.speedup:.2f}× in {mode}, {times}",
            f"what was sped up takes {self.share:.0%} of eager's time, so it can gain at most "
            f"{self.most_gain:.2f}×"
            if any(layer.sped_up for layer in self.layers)
            else "nothing was sped up",
        ]
        if math.inf in self.errors.values():
            lines.append(_INFINITE)
        if self.share and self.speedup > self.most_gain:
            lines.append("the gain beyond that is noise, or comes from other steps")
        return "\n".join(map(str, [*lines, *self.layers, *(self.poolers if self.backend else [])]))


Prepare = Callable[[], Any]  # makes the model ready to run in one way, and returns what to call


@contextmanager
def _fused(step: ModelStep, backend: str | None, precision: str) -> Iterator[Prepare]:
    """The report says what was not found, so nothing warns of it."""
    with empty_compile_cache(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"sase.fast.* found no")
        if backend is not None:
            options: Any = {"precision": precision}
            compiled = torch.compile(step.model, backend=backend, options=options)
            yield lambda: compiled
            return
        capture.compiled.cache_clear()
        with step.isolated():
            optimize(step.root, precision=precision)
            for _ in range(2):  # it traces, and then captures
                step.run(step.root, first=True)
            reinstate = snapshot(step.root)
        yield lambda: (reinstate(), step.root)[1]


def _eager(step: ModelStep) -> Any:
    undo(step.root)
    return step.root


def _check(
    step: ModelStep, backend: str | None, precision: str, rounded: bool
) -> tuple[bool, dict[str, float]]:
    """Without dropout, as the kernels make other draws than torch does."""
    with torch_private.without_dropout():
        with torch.compiler.set_stance("force_eager"):
            eager_outputs, eager_gradients = step.results(partial(_eager, step))
        with _fused(step, backend, precision) as prepare:
            outputs, gradients = step.results(prepare)
    results = [*eager_outputs.values(), *eager_gradients.values()]
    rounded |= any(t.is_floating_point() and t.itemsize < 4 for t in results)
    limits = agreement.ROUNDED if rounded else agreement.FULL
    of_outputs = agreement.output_errors(outputs, eager_outputs)
    of_gradients = agreement.gradient_errors(gradients, eager_gradients, limits)
    agrees = all(error <= limits.output for error in of_outputs.values())
    agrees &= all(error <= limits.gradient for error in of_gradients.values())
    return agrees, dict(sorted((of_outputs | of_gradients).items(), key=lambda item: -item[1]))


def _time_both(step: ModelStep, timer: InterleavedTimer, fused: Prepare) -> None:
    """It leaves the model ready for the fused way."""
    ways: dict[str, Prepare] = {"eager": partial(_eager, step), "fused": fused}
    for name, prepare in ways.items():
        step.run(forward := prepare(), first=True)
        timer.add(name, partial(step.run, forward))
    began = time.perf_counter()
    for i in range(ROUNDS):
        if i < MIN_ROUNDS or time.perf_counter() < began + ENOUGH_SECONDS:
            for name, prepare in ways.items():
                prepare()
                timer.sample(name)


def compare(
    model: Any,
    *inputs: Any,
    train: bool = False,
    backend: str | None = None,
    precision: str = "auto",
    **kwargs: Any,
) -> Comparison:
    """Runs ``model(*inputs, **kwargs)`` eagerly and optimised, checks the results, and times both.

    With ``train=True`` the model is in training mode, and backward is checked and timed too. With
    a ``backend``, that takes `optimize`'s place. The model and the random state are left as they
    were.
    """
    if backend not in (None, *BACKENDS):
        raise ValueError(f"backend is {backend!r}, expected one of: {', '.join(BACKENDS)}")
    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}, expected a module or a function")
    checks.known_precision(precision)
    step = ModelStep(torch_private.unwrapped(model), inputs, kwargs, train)
    device = next((t.device for t in step.known.values() if t.is_cuda), torch.device("cpu"))
    timer = InterleavedTimer(device)

    with step.isolated():
        poolers = poolers_of(step.model, step.inputs, step.keywords)
    steps = eager_steps(step, timer.wait)
    with _fused(step, backend, precision) as prepare, step.isolated():
        try:
            _time_both(step, timer, prepare)
        except Exception as error:  # which the eager runs did not raise
            if backend is None:
                raise
            advice = "With no `backend`, compare measures sase_fast.optimize, which carries on"
            raise RuntimeError(f"{failures.describe(error)}. {advice}") from error
        report = LayerReport(step, steps, poolers, optimized=backend is None)
    rounded = report.has_16_bits or precision == "tf32" or (device.type == "cuda" and allows_tf32())
    agrees, errors = _check(step, backend, precision, rounded)
    return Comparison(
        agrees=agrees,
        speedup=timer.ratio("eager", "fused"),
        poolers=poolers,
        errors=errors,
        share=report.share,
        eager_seconds=statistics.median(timer.samples["eager"]),
        train=train,
        layers=report.layers(),
        backend=backend,
    )
