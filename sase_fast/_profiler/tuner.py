"""A search for a card's tiles, one field at a time, and for its routes' thresholds."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from unittest.mock import patch

import torch

from .._ops.pool import routes
from ..kernels import schedule, tiles
from ..kernels.launch.card import Card, card_of, untuned
from ..kernels.launch.tuning import Tuning
from . import peers
from .timing import InterleavedTimer, Step
from .workloads import Workload, make_problem

Log = Callable[[str], None]
# How many times faster the second route is, for a workload, a dtype and whether to train.
Gain = Callable[[Workload, torch.dtype, bool, str, str], float]

MIN_GAIN = 1.02  # a smaller gain is noise
# The rows of the table, each with a dtype and a mode in which it does most of the work.
ROWS = {
    "long": (torch.bfloat16, False),
    "short": (torch.bfloat16, False),
    "backward": (torch.bfloat16, True),
    "product": (torch.bfloat16, True),
    "projection": (torch.bfloat16, False),
    "scores": (torch.bfloat16, False),
    "float32 long": (torch.float32, False),
    "float32 short": (torch.float32, False),
    "float32 sweep": (torch.float32, False),
    "float32 backward": (torch.float32, True),
    "float32 product": (torch.float32, True),
}
# Every row has to serve these too, as they need the most shared memory. With d = 64, float32 is
# projected in pool_kernel.
LARGEST = [
    Workload("largest", batch, n, d, 350, r, gated=True, bias=True)
    for batch, n, d, r in [
        *((batch, 2048, 600, r) for batch in (1, 16) for r in (32, 64)),
        *((16, 2048, 600, 300), (16, 2048, 64, 32), (2048, 20, 600, 32)),
    ]
]
# Rising sizes, on which one route is expected to overtake another.
WIDTHS = [Workload("width", 8, 4096, d, d // 2, 4) for d in (256, 512, 768, 1024, 2048, 4096, 8192)]
HOPS = [Workload("hops", 8, 2048, 768, 384, r) for r in (1, 4, 8, 16, 32, 64, 256, 1024, 4096)]


def _gain(current: Step, other: Step, device: torch.device) -> float:
    """How many times faster `other` is; 0 if it does not compile, fit or agree."""
    expected = current()
    try:
        got = other()
    except Exception:  # the compiler raises many kinds
        return 0.0
    results = [r if isinstance(r, tuple) else (r,) for r in (expected, got)]
    for old, new in zip(*results, strict=True):
        # Not the biases' gradients: b2's is rounding alone.
        if old.dim() > 1 and not (old - new).abs().max() <= 0.03 * old.abs().max():
            return 0.0
    timer = InterleavedTimer(device)
    timer.add("current", current)
    timer.add("other", other)
    for name in ("current", "other") * 3:
        timer.sample(name)
    return timer.ratio("current", "other")


def _with_row(card: Card, kind: str, row: tiles.Tiles, step: Step) -> Step:
    def changed() -> object:
        current, card.tiles[kind] = card.tiles[kind], row
        try:
            return step()
        finally:
            card.tiles[kind] = current

    return changed


def _on_route(route: str, step: Step) -> Step:
    def forced() -> object:
        with routes.force(route):
            return step()

    return forced


def _steps(kind: str, workloads: Sequence[Workload], device: torch.device) -> Iterator[Step]:
    (dtype, train), card = ROWS[kind], untuned(device)
    float32, processors = dtype == torch.float32, card.processors
    split = kind == "float32 sweep" or (float32 and train and not card.fast_tf32)
    for w in workloads:
        layer = tiles.LayerSpec(
            w.d, w.da, w.r, w.d, float32, split=split, gated=w.gated, activation="tanh"
        )
        batch = schedule.BatchSpec(w.batch * w.n, w.batch, masked=w.lengths() is not None)
        if kind in schedule.kinds(layer, batch, processors).values():
            step = peers.fused(make_problem(w, device, dtype, train), "triton")
            yield _on_route(routes.SPLIT if split else routes.FUSED, step)


def _tune_row(kind: str, steps: list[Step], device: torch.device, log: Log) -> None:
    card = card_of(device)
    for field, choices in tiles.CHOICES.items():
        for value in choices:
            if (other := card.tiles[kind]._replace(**{field: value})) == card.tiles[kind]:
                continue
            gains = [_gain(step, _with_row(card, kind, other, step), device) for step in steps]
            gain = statistics.geometric_mean(gains) if all(gains) else 0.0
            log(f"{kind}: {field}={value} {f'{gain:.2f}×' if gain else 'is unusable'}")
            if gain > MIN_GAIN:
                card.tiles[kind] = other


def _crossover(
    sizes: dict[int, Workload], dtype: torch.dtype, first: str, second: str, gain: Gain, log: Log
) -> int:
    """The last size at which the first route is no slower than the second, in both modes."""
    held = 0
    for size, w in sizes.items():
        forward, training = (gain(w, dtype, train, first, second) for train in (False, True))
        log(f"{w.name} {size}: {second} is {forward:.2f}× {first}, and in training {training:.2f}×")
        if forward * training > MIN_GAIN**2:
            return held
        held = size
    return tiles.NO_LIMIT


def thresholds(gain: Gain, log: Log) -> tiles.Thresholds:
    """`gain` may measure, or estimate."""
    widths = {tiles.projection_width(w.d, w.da): w for w in WIDTHS}
    hops = {w.r: w for w in HOPS}
    return tiles.Thresholds(
        most_fused_width=_crossover(widths, torch.bfloat16, routes.FUSED, routes.SPLIT, gain, log),
        most_float32_hops=_crossover(hops, torch.float32, routes.SPLIT, routes.PLAIN, gain, log),
    )


def search(workloads: Sequence[Workload], device: torch.device, log: Log) -> Tuning:
    """Starts from the shipped table, and leaves the running process as it was."""

    def measured(w: Workload, dtype: torch.dtype, train: bool, first: str, second: str) -> float:
        problem = make_problem(w, device, dtype, train)
        other = peers.fused(problem, "reference" if second == routes.PLAIN else "triton")
        mine = peers.fused(problem, "triton")
        return _gain(_on_route(first, mine), _on_route(second, other), device)

    card = card_of(device)
    with patch.dict(card.tiles, untuned(device).tiles), patch.object(card, "being_tuned", True):
        for kind in ROWS:
            if steps := list(_steps(kind, [*workloads, *LARGEST], device)):
                _tune_row(kind, steps, device, log)
        return Tuning(dict(card.tiles), thresholds(measured, log))
