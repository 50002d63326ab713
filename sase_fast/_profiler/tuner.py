"""A search for better rows of the tile table, one field at a time."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources

from ..kernels import launch, tiles
from . import peers
from .timing import Contest
from .workloads import Workload, make_problem

CHOICES = {
    "tokens": (32, 64, 128, 256),
    "depth": (16, 32, 64, 128),
    "units": (32, 64, 128, 256),
    "columns": (32, 64, 128),
    "warps": (4, 8),
    "stages": (2, 3, 4),
}
WORTHWHILE = 1.02  # a smaller gain is noise


def _gain(
    rows: dict[str, tiles.Tiles], kind: str, other: tiles.Tiles, step: peers.Step, contest: Contest
) -> float:
    """How many times faster `other` is than the current row; 0 if it does not fit or disagrees."""

    def changed() -> object:
        current, rows[kind] = rows[kind], other
        try:
            return step()
        finally:
            rows[kind] = current

    try:
        results = [r if isinstance(r, tuple) else (r,) for r in (step(), changed())]
    except OutOfResources:
        return 0.0
    # Training returns M and then dw1.
    for old, new in zip(results[0][:2], results[1], strict=False):
        if not (old - new).abs().max() <= 0.03 * old.abs().max():
            return 0.0
    contest.enter("current", step)
    contest.enter("other", changed)
    for name in ("current", "other") * 3:
        contest.sample(name)
    return contest.ratio("current", "other")


def table(
    workloads: Sequence[Workload], device: torch.device, say: Callable[[str], None]
) -> Iterator[str]:
    capability, processors = launch.hardware(device)
    family = tiles.family(capability)
    rows = tiles.TABLE[family]
    yield f'"{family}": {{'
    with patch.dict(rows):
        for kind in rows:
            dtype, train = (
                torch.float32 if kind == "float32" else torch.bfloat16,
                kind == "backward",
            )
            steps = [
                peers.fused(make_problem(w, device, dtype, train), "triton")
                for w in workloads
                if tiles.kind(dtype.itemsize, train, w.batch * w.n, w.batch, processors) == kind
            ]
            gained = 1.0
            for field, choices in CHOICES.items() if steps else ():
                for value in choices:
                    if (other := rows[kind]._replace(**{field: value})) == rows[kind]:
                        continue
                    gains = [_gain(rows, kind, other, step, Contest(device)) for step in steps]
                    gain = statistics.geometric_mean(gains) if all(gains) else 0.0
                    say(f"{kind}: {field}={value} {f'{gain:.2f}×' if gain else 'is unusable'}")
                    if gain > WORTHWHILE:
                        rows[kind], gained = other, gained * gain
            note = f"{gained:.2f}× the shipped row" if steps else "no workload uses this row"
            yield f'    "{kind}": Tiles{tuple(rows[kind])},  # {note}'
    yield "},"
