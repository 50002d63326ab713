"""What `sase-fast profile` is to measure: workloads, changed by flags or read from a file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from .._profiler import recurrent, tensors
from .._profiler.operations import AnyWorkload
from .._profiler.workloads import CPU_WORKLOADS, HEADLINE, WORKLOADS, Workload
from .common import choices, err

NAMED: dict[str, AnyWorkload] = {**WORKLOADS, **recurrent.WORKLOADS}
GROUPS = {"headline": HEADLINE, "all": CPU_WORKLOADS} | {
    cell: tuple(name for name in recurrent.WORKLOADS if name.startswith(cell))
    for cell in ("lstm", "gru")
}
_FLAGS = {"batch": "--batch", "n": "--length", "d": "--input-dim", "da": "--attention-dim"}
_FLAGS |= {"r": "--hops"}


def _changed(w: AnyWorkload, changes: dict[str, Any]) -> AnyWorkload:
    for field in changes:
        if not hasattr(w, field):
            flag = _FLAGS.get(field, f"--{field.replace('_', '-')}")
            raise ValueError(f"{flag} does not apply to the workload {w.name}")
    return replace(w, name=f"{w.name}, changed" if changes else w.name, **changes)


def named(names: str, changes: dict[str, Any]) -> list[AnyWorkload]:
    return [
        _changed(NAMED[name], changes)
        for group in choices("--workload", names, [*NAMED, *GROUPS])
        for name in GROUPS.get(group, [group])
    ]


def with_lengths(base: AnyWorkload, sweep: str) -> list[AnyWorkload]:
    lengths = [part.strip() for part in sweep.split(",")]
    if not all(n.isdecimal() and 0 < int(n) < 2**62 for n in lengths):
        raise ValueError(f"--sweep is {sweep!r}, expected lengths such as 512,2048,8192")
    return [replace(base, n=int(n)) for n in lengths]


def from_file(
    file: Path, key: str | None, prefix: str | None, base: Workload, changes: dict[str, Any]
) -> tuple[Workload, dict[str, Tensor]]:
    """`base` has the flags' `changes` in it. They fill in what the file leaves open."""
    found, given = tensors.describe(tensors.load(file, key, prefix, err.print), base)
    for size, flag in _FLAGS.items():
        if size in changes and changes[size] != getattr(found, size):
            raise ValueError(
                f"got {flag} {changes[size]}, though {file} has {getattr(found, size)}; "
                "leave the flag out"
            )
    if "mask" in given and "padding" in changes:
        raise ValueError(f"got --padding, though {file} has a mask or lengths of its own")
    return replace(found, name=file.name), given
