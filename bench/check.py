"""Fails if a benchmark has lost ground on eager PyTorch since the baseline.

Each file's ratio comes from interleaved rounds of one run, so a machine that is slower today does
not count as a regression.
"""

import argparse
import json
import sys
from pathlib import Path


def read(path: Path) -> dict[str, dict]:
    try:
        entries = json.loads(path.read_bytes())["benchmarks"]
        found = {entry["name"]: entry["extra_info"] for entry in entries}
        for name, info in found.items():
            if info["format"] != 1:
                sys.exit(f"{path} has format {info['format']}, expected 1")
            if "eager" not in info["ratios"]:
                sys.exit(f"{name} in {path} was run without the eager peer")
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read {path} as a result of `make bench`: {error!r}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("current", type=Path)
    parser.add_argument("--tolerance", type=float, default=0.2, help="the slowdown that fails")
    args = parser.parse_args()
    baseline, current = read(args.baseline), read(args.current)
    if not baseline.keys() & current.keys():
        sys.exit("the two files have no benchmark in common")

    failed = False
    for name, now in current.items():
        if (before := baseline.get(name)) is None:
            print(f"{name:30} not in the baseline")
            continue
        if before["setting"] != now["setting"]:
            sys.exit(f"{name} ran as {now['setting']}, and its baseline as {before['setting']}")
        old, new = before["ratios"]["eager"], now["ratios"]["eager"]
        slower = old / new > 1 + args.tolerance
        failed |= slower
        print(f"{name:30} {old:6.2f}x -> {new:6.2f}x eager  {'REGRESSION' if slower else 'ok'}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
