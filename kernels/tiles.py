"""Tile sizes for each GPU family. `sase-fast tune` prints rows for this table."""

from typing import Any, NamedTuple

MOST_HOPS = 64  # in one block; with more, T is written once and read by each block


class Tiles(NamedTuple):
    tokens: int
    depth: int  # the step along a product's inner axis
    units: int  # the step along da, halved with a gate
    columns: int  # the step along the pooled values or dh
    warps: int
    stages: int


# "short" is for sequences or batches too small to fill the chip with "long" tiles. The rows were
# chosen from compiler output (shared memory and spills), not from timings.
TABLE = {
    "sm_90": {
        "long": Tiles(128, 32, 128, 32, 8, 4),
        "short": Tiles(64, 64, 64, 64, 4, 3),
        "backward": Tiles(128, 64, 64, 128, 8, 3),
        "float32": Tiles(64, 16, 64, 32, 8, 2),
    },
    "sm_80": {
        "long": Tiles(128, 32, 64, 64, 8, 3),
        "short": Tiles(64, 32, 64, 64, 4, 3),
        "backward": Tiles(128, 32, 64, 128, 8, 3),
        "float32": Tiles(64, 16, 64, 32, 8, 2),
    },
}


def family(capability: int) -> str:
    """The sm_80 rows fit in 99 KB of shared memory, so they serve every other newer card too."""
    return "sm_90" if capability // 10 == 9 else "sm_80"


def kind(itemsize: int, backward: bool, tokens: int, sequences: int, processors: int) -> str:
    if itemsize == 4:
        return "float32"
    if backward:
        return "backward"
    return "short" if tokens <= 64 * sequences or tokens < 128 * processors else "long"


def _within(step: int, size: int) -> int:
    """No wider than the axis needs, and no narrower than a matrix instruction."""
    return max(16, min(step, 1 << (size - 1).bit_length()))


def settings(row: Tiles, d: int, da: int, r: int, dv: int, gated: bool) -> dict[str, Any]:
    return {
        "TOKENS": row.tokens,
        "DEPTH": row.depth,
        "UNITS": _within(row.units // 2 if gated else row.units, da),
        "COLUMNS": _within(row.columns, max(d, dv)),
        "HOPS": _within(MOST_HOPS, r),
        "num_warps": row.warps,
        "num_stages": row.stages,
    }
