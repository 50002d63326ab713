"""Interleaved timing. Machines drift, so only ratios within one round mean much."""

import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from .._ops.pool.launchers import cpp

Step = Callable[[], Any]
BURST = 0.1  # seconds of back-to-back calls in one sample


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.0f} µs"


def wait_until_idle() -> None:
    """Waits until the previous step's threads have stopped spinning."""
    for _ in range(100):
        start = time.process_time()
        time.sleep(0.04 if sys.platform == "win32" else 0.01)  # its CPU clock ticks every 16 ms
        if time.process_time() - start < 0.002:
            return


class InterleavedTimer:
    """Seconds per call of several steps: one sample of each per round."""

    def __init__(self, device: torch.device, min_warm_ups: int = 0) -> None:
        self.min_warm_ups = min_warm_ups  # untimed calls before each sample, however slow they are
        self.wait: Callable[[], None] = lambda: None
        if device.type == "cuda":
            self.wait = lambda: torch.cuda.synchronize(device)
        self.steps: dict[str, Step] = {}
        self.repeats: dict[str, int] = {}
        self.samples: dict[str, list[float]] = {}

    def _time(self, step: Step, repeats: int) -> float:
        self.wait()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        self.wait()
        return (time.perf_counter() - start) / repeats

    def add(self, name: str, step: Step) -> None:
        """Warms a step up, compilation included, and sizes its bursts."""
        seconds = self._time(step, 1)
        if seconds < BURST or name == "compile" or torch.cuda.is_initialized():
            seconds = self._time(step, 1)
        self.steps[name], self.samples[name] = step, []
        self.repeats[name] = math.ceil(BURST / seconds)

    def prepare(self, name: str) -> None:
        wait_until_idle()
        # This wakes its threads, and brings back its memory and its share of the caches.
        for _ in range(max(self.repeats[name] // 2, self.min_warm_ups)):
            self.steps[name]()

    def sample(self, name: str) -> None:
        self.prepare(name)
        seconds = self._time(self.steps[name], self.repeats[name])
        self.samples[name].append(seconds)
        self.repeats[name] = math.ceil(BURST / seconds)

    def ratios(self, slow: str, fast: str) -> list[float]:
        """One step's time divided by another's, for each round."""
        return [a / b for a, b in zip(self.samples[slow], self.samples[fast], strict=True)]

    def ratio(self, slow: str, fast: str) -> float:
        return statistics.median(self.ratios(slow, fast))


def peak_step(device: torch.device, dtype: torch.dtype) -> tuple[Step, float]:
    """A step at the machine's peak, and its FLOPs: multiply-adds alone, or a large product."""
    if device.type == "cuda":
        square = torch.randn(8192, 8192, device=device, dtype=dtype)
        return lambda: square @ square, 2 * 8192**3

    def step() -> float:
        return cpp.extension.peak_loop(2_000_000, torch.get_num_threads(), dtype == torch.bfloat16)

    return step, step()
