"""When a speed-up over eager has regressed, for `profile --baseline` and `make bench-check`.

A speed-up comes from interleaved rounds, so a machine that is slower today leaves it as it was.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

TOLERANCE = 1.2  # the factor by which a speed-up may fall
ATTEMPTS = 3  # a fall has to show in each

Result = TypeVar("Result")


class Threshold:
    """The least speed-up that passes, given a baseline's and those of its rounds."""

    def __init__(self, speedup: float, rounds: Sequence[float]) -> None:
        if not 0 < speedup < math.inf:
            raise ValueError(f"a ratio is {speedup}")
        # The fall counts from the lower quartile, so that a lucky baseline fails nothing.
        low = statistics.quantiles(rounds, method="inclusive")[0] if len(rounds) > 1 else rounds[0]
        self.baseline, self.least = speedup, speedup * low / statistics.median(rounds) / TOLERANCE

    def passes(self, speedup: float) -> bool:
        return speedup >= self.least

    def best_of(self, attempts: Iterable[Result], speedup_of: Callable[[Result], float]) -> Result:
        """Takes attempts until one passes: noise goes away, and a regression stays."""
        results = []
        for result in islice(attempts, ATTEMPTS):
            results.append(result)
            if self.passes(speedup_of(result)):
                break
        return max(results, key=speedup_of)

    def verdict(self, speedup: float) -> str:
        return (
            f"{'ok' if self.passes(speedup) else 'REGRESSION'}: {speedup:.2f}× eager; "
            f"the baseline has {self.baseline:.2f}×, and allows {self.least:.2f}×"
        )
