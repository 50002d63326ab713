"""Reading an earlier `profile --json`, and finding its run of the same case."""

import json
from dataclasses import asdict
from pathlib import Path

from .measure import FORMAT, Record
from .peers import OURS
from .recurrent import RecurrentWorkload
from .regression import Threshold
from .workloads import Workload

_ASKED = "tokens", "mode", "recompute", "device", "dtype", "threads"


def speedup_of(record: Record) -> float:
    if "eager" not in record["timings"]:
        raise ValueError(f"eager could not be run: {record['skipped']['eager']}")
    return float(record["timings"]["eager"]["ratio"])


def _case(record: Record) -> Record:
    """What has to be the same. a030d87 recorded no precision or activation."""
    w = record["workload"]
    sizes = asdict((RecurrentWorkload if "cell" in w else Workload)(**w))
    for name in ("name", "ragged", "padding"):  # the number of tokens stands for the last two
        del sizes[name]
    asked = {name: record[name] for name in _ASKED}
    return sizes | asked | {"precision": record.get("precision", "auto")}


def _threshold(record: Record) -> Threshold | None:
    if "eager" not in record["timings"]:
        return None
    samples = [record["timings"][name]["samples"] for name in ("eager", OURS)]
    rounds = [eager / ours for eager, ours in zip(*samples, strict=True)]
    return Threshold(speedup_of(record), rounds)


class Baseline:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is {stored['format']!r}, expected {FORMAT}")
            self._machine = dict(stored["machine"])
            self._runs = [(_case(run), _threshold(run)) for run in stored["runs"]]
            if not self._runs:
                raise ValueError("it has no runs")
        except (ValueError, LookupError, TypeError, ZeroDivisionError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is no result of `profile --json`: {cause}") from None

    def other_hardware(self, machine: Record) -> str | None:
        kind = "gpu" if "gpu" in machine else "cpu"
        return None if self._machine.get(kind) == machine[kind] else self._machine.get(kind)

    def threshold(self, setting: Record) -> Threshold:
        """From the run of the same case. The backend and the route may differ, as they are ours."""
        now = _case(setting)

        def differing(case: Record) -> list[str]:
            return [f"{key}={case[key]}, not {now[key]}" for key in now if case[key] != now[key]]

        runs = [run for run in self._runs if run[0].keys() == now.keys()]
        if not runs:
            raise ValueError(f"{self.path} has no run of this operation")
        case, threshold = min(runs, key=lambda run: len(differing(run[0])))
        if differing(case):
            raise ValueError(
                f"{self.path} has no run of this case; its nearest has {'; '.join(differing(case))}"
            )
        if threshold is None:
            raise ValueError(f"{self.path} was recorded without the eager peer")
        return threshold
