"""Whether a ratio to eager has fallen since an earlier profile.

A ratio comes from interleaved rounds, so a machine that is slower today leaves it as it was.
"""

import json
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from .measure import FORMAT, Record
from .peers import OURS
from .workloads import Workload

TOLERANCE = 1.2  # the fall that counts
ATTEMPTS = 3  # a fall has to show in each
_ASKED = "tokens", "mode", "recompute", "device", "dtype", "threads"


def _ratio(record: Record) -> float:
    if "eager" not in record["timings"]:
        raise ValueError(f"eager could not be run: {record['skipped']['eager']}")
    return float(record["timings"]["eager"]["ratio"])


class Earlier(NamedTuple):
    ratio: float
    least: float  # that today's may be

    def is_kept_by(self, record: Record) -> bool:
        return _ratio(record) >= self.least

    def best_of(self, measure: Callable[[], Record]) -> Record:
        """Noise passes, and a regression stays."""
        records = [measure()]
        while not self.is_kept_by(records[-1]) and len(records) < ATTEMPTS:
            records.append(measure())
        return max(records, key=_ratio)

    def verdict(self, record: Record) -> str:
        return (
            f"{'ok' if self.is_kept_by(record) else 'REGRESSION'}: {_ratio(record):.2f}× eager; "
            f"the baseline has {self.ratio:.2f}×, and allows {self.least:.2f}×"
        )


def _case(record: Record) -> Record:
    """What has to be the same. The first release recorded no precision or activation."""
    sizes = asdict(Workload(**record["workload"]))
    for name in ("name", "ragged", "padding"):  # the number of tokens stands for the last two
        del sizes[name]
    asked = {name: record[name] for name in _ASKED}
    return sizes | asked | {"precision": record.get("precision", "auto")}


def _earlier(record: Record) -> Earlier | None:
    """A lucky baseline sets no bar: the fall counts from the lower quartile of its rounds."""
    if "eager" not in record["timings"]:
        return None
    samples = [record["timings"][name]["samples"] for name in ("eager", OURS)]
    rounds = [eager / ours for eager, ours in zip(*samples, strict=True)]
    if not 0 < (ratio := _ratio(record)) < math.inf:
        raise ValueError(f"a ratio is {ratio}")
    low = statistics.quantiles(rounds, method="inclusive")[0] if len(rounds) > 1 else rounds[0]
    return Earlier(ratio, ratio * low / statistics.median(rounds) / TOLERANCE)


class Baseline:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is {stored['format']!r}, expected {FORMAT}")
            self._machine = dict(stored["machine"])
            self._runs = [(_case(run), _earlier(run)) for run in stored["runs"]]
            if not self._runs:
                raise ValueError("it has no runs")
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is no result of `profile --json`: {cause}") from None

    def other_hardware(self, machine: Record) -> str | None:
        kind = "gpu" if "gpu" in machine else "cpu"
        return None if self._machine.get(kind) == machine[kind] else self._machine.get(kind)

    def of(self, setting: Record) -> Earlier:
        """The run of the same case. The backend and the route may differ, as they are ours."""
        now = _case(setting)

        def differing(case: Record) -> list[str]:
            return [f"{key}={case[key]}, not {now[key]}" for key in now if case[key] != now[key]]

        case, earlier = min(self._runs, key=lambda run: len(differing(run[0])))
        if differing(case):
            raise ValueError(
                f"{self.path} has no run of this case; its nearest has {'; '.join(differing(case))}"
            )
        if earlier is None:
            raise ValueError(f"{self.path} was recorded without the eager peer")
        return earlier
