"""Tile sizes and route thresholds for each GPU family, and the rules that every tile obeys."""

import functools
from typing import Any, NamedTuple

from .layout import padded

MAX_HOPS = 64  # that pool_kernel pools by itself; with more it writes the scores
MAX_SCALAR_HOPS = 4  # in float32, so few hops are cheaper without matrix instructions

# Two faults of ptxas give wrong code for sm_90. They were found in ptxas 12.8 (Triton 3.6 and 3.7),
# and 12.9 (Triton 3.8) still has the first.
# 1. A wgmma's operand in registers is overwritten while it runs, if its loop prefetches
#    (triton#9433). So a loop that computes an operand has this many stages, unless each step waits
#    for its product anyway, as it does with "tf32x3".
COMPUTED_STAGES = 1
# 2. A wgmma's descriptor comes from a register that nothing wrote, if the loop over the pooled
#    columns does not prefetch: it has one step or one stage, or rows are an odd number of 16-bit
#    values. Its step is then no wider than this, which is too narrow for a wgmma.
MAX_COLUMNS_WITHOUT_PREFETCH = 32


class Tiles(NamedTuple):
    tokens: int
    depth: int  # the step along a product's inner axis
    units: int  # the step along da, halved with a gate; in a "product" row also along the hops
    columns: int  # the step along the pooled values or dh
    warps: int
    stages: int


CHOICES = {
    "tokens": (32, 64, 128, 256),
    "depth": (16, 32, 64, 128),
    "units": (32, 64, 128, 256),
    "columns": (32, 64, 128, 256),
    "warps": (4, 8),
    "stages": (1, 2, 3, 4),
}

# "short" is for sequences or batches too small to fill the chip with "long" tiles. "product" is for
# the weights' gradients and for many hops. The rows were chosen from compiler output (shared memory
# and spills), not from timings. "float32 sweep" is float32's forward; tuning files store the names.
TABLE = {
    "sm_90": {
        "long": Tiles(128, 64, 128, 64, 8, 4),
        "short": Tiles(64, 64, 64, 64, 4, 3),
        "backward": Tiles(128, 64, 64, 128, 8, 3),
        "product": Tiles(128, 64, 128, 256, 8, 3),
        "float32 sweep": Tiles(64, 32, 32, 32, 8, 3),
        "float32 backward": Tiles(64, 32, 64, 64, 4, 2),
        "float32 product": Tiles(128, 32, 64, 64, 8, 3),
    },
    "sm_80": {
        "long": Tiles(128, 32, 64, 64, 8, 3),
        "short": Tiles(64, 32, 64, 64, 4, 3),
        "backward": Tiles(128, 32, 64, 128, 8, 3),
        "product": Tiles(128, 32, 128, 128, 8, 3),
        "float32 sweep": Tiles(64, 32, 32, 32, 8, 3),
        "float32 backward": Tiles(64, 32, 64, 64, 4, 2),
        "float32 product": Tiles(128, 32, 64, 64, 8, 3),
    },
}


class Thresholds(NamedTuple):
    """Where one route gives way to another."""

    most_fused_width: int  # in 16 bits; a wider projection is left to cuBLAS
    most_float32_hops: int  # more hops are left to PyTorch


NO_LIMIT = 1 << 30
# Estimates, from `make gpu-model`. "other" is for cards whose TF32 is no faster than their float32.
THRESHOLDS = {
    "sm_90": Thresholds(most_fused_width=256, most_float32_hops=NO_LIMIT),
    "sm_80": Thresholds(most_fused_width=192, most_float32_hops=NO_LIMIT),
    "other": Thresholds(most_fused_width=64, most_float32_hops=16),
}


def table_for(capability: int) -> dict[str, Tiles]:
    """The sm_80 rows fit in 99 KB of shared memory, so they serve every other newer card too."""
    return dict(TABLE["sm_90" if capability // 10 == 9 else "sm_80"])


def thresholds_for(capability: int) -> Thresholds:
    """Hopper (9.x) and Blackwell's 10.x and 11.x have data-centre tensor cores. Of 8.x, 8.0 has."""
    if capability // 10 in (9, 10, 11):
        return THRESHOLDS["sm_90"]
    return THRESHOLDS["sm_80" if capability == 80 else "other"]


def projection_width(d: int, units: int) -> int:
    """A token's multiplications in the projection, for each number that fusing it saves moving."""
    return d * units // (d + 2 * units)


class LayerSpec(NamedTuple):
    """What tiles depend on, besides their row of the table."""

    d: int  # da, on the split route
    da: int
    r: int
    dv: int
    float32: bool
    split: bool
    gated: bool
    activation: str

    @property
    def many_hops(self) -> bool:
        return self.r > MAX_HOPS


def kinds(layer: LayerSpec, tokens: int, sequences: int, processors: int) -> dict[str, str]:
    """The table's row for each kind of work."""
    forward = "short" if tokens <= 64 * sequences or tokens < 128 * processors else "long"
    backward, product = "backward", "product"
    if layer.float32:
        forward, backward, product = "float32 sweep", "float32 backward", "float32 product"
    if layer.many_hops:
        forward = backward = product
    return {"forward": forward, "backward": backward, "product": product}


def tile_size(step: int, size: int, least: int = 16) -> int:
    """No wider than the axis needs, and no narrower than a matrix instruction."""
    return max(least, min(step, 1 << (size - 1).bit_length()))


def reduction_options(size: int, row: int, processors: int) -> dict[str, Any]:
    """For adding up parts. A small result is cut finely, so that one long bag has many programs."""
    columns = tile_size(1024, min(row, size // processors), least=32)
    options = {"num_warps": 4, "num_stages": 1, "maxnreg": None}
    return {"COLUMNS": columns, "PARTS": min(64, 4096 // columns), **options}


def _precision(layer: LayerSpec, tf32: bool) -> str:
    if not layer.float32:
        return "ieee"  # which says nothing about 16-bit operands
    if layer.split and layer.r <= MAX_SCALAR_HOPS:
        return "scalar"
    if tf32:
        return "tf32"
    return "tf32x3" if layer.split else "ieee"  # three TF32 products have float32's accuracy


@functools.lru_cache(maxsize=1024)
def kernel_options(layer: LayerSpec, row: Tiles, tf32: bool, work: str) -> dict[str, Any]:
    """The kernels' constants and compiler options. Callers share the result, and only read it."""
    precision = _precision(layer, tf32)
    least = 1 if precision == "scalar" else 16
    hops = tile_size(max(row.units, MAX_HOPS) if layer.many_hops else MAX_HOPS, layer.r, least)
    stages = COMPUTED_STAGES if precision == "tf32" else row.stages  # rounding is computing
    columns = tile_size(row.columns, layer.dv if work == "forward" else max(layer.d, layer.dv))
    prefetches = layer.dv > columns and stages > 1 and (layer.float32 or layer.dv % 2 == 0)
    if work == "forward" and not prefetches:
        columns = min(columns, MAX_COLUMNS_WITHOUT_PREFETCH)
    units, depth = tile_size(row.units // 2 if layer.gated else row.units, layer.da), row.depth
    # With one wide step along da, pool_kernel keeps w1's addresses in registers, and would spill.
    if work == "forward" and not layer.many_hops and units >= max(layer.da, 128):
        depth = min(depth, 32)
    return {
        "D": layer.d,
        "DA": layer.da,
        "R": layer.r,
        "DV": layer.dv,
        "DA_ROW": padded(layer.da),
        "R_ROW": hops if precision == "scalar" else padded(layer.r),
        "GATED": layer.gated,
        "ACTIVATION": layer.activation,
        "PRECISION": precision,
        "TOKENS": row.tokens,
        "DEPTH": depth,
        "UNITS": units,
        "COLUMNS": columns,
        "HOPS": hops,
        "HOP_DEPTH": min(hops, row.depth),
        "COMPUTED_STAGES": row.stages if precision in ("tf32x3", "scalar") else COMPUTED_STAGES,
        "num_warps": row.warps,
        "num_stages": stages,
        # Left to choose, ptxas spills a little to fit one more block.
        "maxnreg": None if work == "backward" else 255,
    }
