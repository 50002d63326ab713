"""Runs the benchmarks, and fails if one has lost ground on eager PyTorch since the baseline.

The rule is that of `sase-fast profile --baseline`: see sase_fast/_profiler/regression.py.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sase_fast._profiler.regression import Threshold

Benchmark = dict  # the extra_info of one entry in pytest-benchmark's JSON


def speedup_of(benchmark: Benchmark) -> float:
    return benchmark["ratios"]["eager"]


def threshold_of(benchmark: Benchmark) -> Threshold:
    speedup = speedup_of(benchmark)
    return Threshold(speedup, benchmark.get("eager_rounds", [speedup]))  # 0.1.0 stored no rounds


def read(path: Path) -> dict[str, Benchmark]:
    try:
        entries = json.loads(path.read_bytes())["benchmarks"]
        found = {entry["name"]: entry["extra_info"] for entry in entries}
        for name, benchmark in found.items():
            if benchmark["format"] != 1:
                sys.exit(f"{path} has format {benchmark['format']}, expected 1")
            if "eager" not in benchmark["ratios"]:
                sys.exit(f"{name} in {path} was run without the eager peer")
            threshold_of(benchmark)
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        sys.exit(f"cannot read {path} as a result of `make bench`: {error!r}")
    return found


def run(options: list[str], out: Path | None = None) -> dict[str, Benchmark]:
    with tempfile.TemporaryDirectory() as scratch:
        out = out or Path(scratch, "run.json")
        pytest = sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent)
        if subprocess.run([*pytest, f"--benchmark-json={out}", *options]).returncode:
            sys.exit("the benchmarks did not pass")
        return read(out)


def attempts(name: str, first: Benchmark, options: list[str]) -> Iterator[Benchmark]:
    yield first
    while True:
        yield run([*options, "-k", name])[name]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to pytest.", allow_abbrev=False
    )
    parser.add_argument("baseline", type=Path)
    parser.add_argument("--out", type=Path, help="where to keep the first run")
    args, options = parser.parse_known_args(arguments)
    baseline = read(args.baseline)
    if args.out and args.out.resolve() == args.baseline.resolve():
        sys.exit(f"{args.out} is the baseline, and would be overwritten")
    current = run(options, args.out)
    if not baseline.keys() & current.keys():
        sys.exit("the baseline has none of the benchmarks that ran")

    failed, verdicts = False, dict.fromkeys(current, "not in the baseline")
    for name in filter(baseline.__contains__, current):
        before, now = baseline[name], current[name]
        if before["setting"] != now["setting"]:
            sys.exit(f"{name} ran as {now['setting']}, and its baseline as {before['setting']}")
        threshold = threshold_of(before)
        speedup = speedup_of(threshold.best_of(attempts(name, now, options), speedup_of))
        failed |= not threshold.passes(speedup)
        verdicts[name] = threshold.verdict(speedup)
    for name, verdict in verdicts.items():
        print(f"{name:30} {verdict}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
