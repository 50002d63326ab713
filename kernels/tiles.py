"""Tile sizes and route thresholds for each GPU family, and the rules that every tile obeys."""

import functools
from typing import Any, NamedTuple

from .layout import padded

MAX_HOPS = 64  # that pool_kernel takes; more go to score_kernel
MAX_FLOAT32_HOPS = 32  # likewise; the operands of three products take more shared memory
MAX_SCALAR_HOPS = 4  # in float32, so few hops are cheaper without matrix instructions

# For sm_90, ptxas 12.8 and 12.9 overwrite a wgmma's operand in registers while it runs, if its loop
# prefetches (triton#9433). So a loop that computes an operand has this many stages, unless each
# step waits for its product anyway, as it does in float32.
COMPUTED_STAGES = 1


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
# the weights' gradients and for many hops. "projection" and "scores" are for the kernels of
# layers.py. "float32 sweep" is the split route's forward; tuning files store the names. The sm_90
# rows were timed on an H100. The sm_80 rows were chosen from compiler output: shared memory and
# spills.
TABLE = {
    "sm_90": {
        "long": Tiles(128, 64, 128, 64, 8, 4),
        "short": Tiles(64, 64, 128, 64, 4, 3),
        "backward": Tiles(128, 32, 64, 128, 4, 4),
        "product": Tiles(64, 64, 128, 128, 4, 3),
        "projection": Tiles(128, 64, 128, 128, 4, 3),
        "scores": Tiles(128, 64, 64, 128, 4, 3),
        "float32 long": Tiles(128, 32, 128, 128, 8, 3),
        "float32 short": Tiles(32, 32, 64, 128, 4, 3),
        "float32 sweep": Tiles(64, 32, 32, 64, 4, 3),
        "float32 backward": Tiles(64, 32, 64, 128, 4, 3),
        "float32 product": Tiles(128, 32, 128, 128, 8, 3),
    },
    "sm_80": {
        "long": Tiles(128, 32, 64, 64, 8, 3),
        "short": Tiles(64, 32, 64, 64, 4, 3),
        "backward": Tiles(128, 32, 64, 128, 8, 3),
        "product": Tiles(128, 32, 128, 128, 8, 3),
        "projection": Tiles(128, 32, 128, 128, 8, 3),
        "scores": Tiles(128, 32, 128, 128, 8, 3),
        "float32 long": Tiles(64, 32, 64, 64, 4, 3),
        "float32 short": Tiles(32, 32, 64, 64, 4, 3),
        "float32 sweep": Tiles(64, 32, 32, 64, 4, 3),
        "float32 backward": Tiles(64, 32, 64, 64, 4, 2),
        "float32 product": Tiles(128, 32, 64, 64, 8, 3),
    },
}


class Thresholds(NamedTuple):
    """Where one route gives way to another."""

    most_fused_width: int  # in 16 bits; a wider projection is left to cuBLAS
    most_float32_hops: int  # more hops are left to PyTorch


NO_LIMIT = 1 << 30
# Timings on an H100 bear out the first row. The others are estimates, from `make gpu-model`.
# "other" is for cards whose TF32 is no faster than their float32.
THRESHOLDS = {
    "sm_90": Thresholds(most_fused_width=256, most_float32_hops=NO_LIMIT),
    "sm_80": Thresholds(most_fused_width=192, most_float32_hops=NO_LIMIT),
    "other": Thresholds(most_fused_width=64, most_float32_hops=16),
}


def is_hopper(capability: int) -> bool:
    return capability // 10 == 9


def table_for(capability: int) -> dict[str, Tiles]:
    """The sm_80 rows fit in 99 KB of shared memory, so they serve every other newer card too."""
    return dict(TABLE["sm_90" if is_hopper(capability) else "sm_80"])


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
        return self.r > (MAX_FLOAT32_HOPS if self.float32 else MAX_HOPS)


def tile_size(step: int, size: int, least: int = 16) -> int:
    """No wider than the axis needs, and no narrower than a matrix instruction."""
    return max(least, min(step, 1 << (size - 1).bit_length()))


def reduction_columns(size: int, row: int, processors: int) -> int:
    """For adding up parts. A small result is cut finely, so that one long bag has many programs."""
    return tile_size(1024, min(row, size // processors), least=32)


def merge_columns(layer: LayerSpec, sequences: int, processors: int) -> int:
    """Two widths serve every batch size, as each is another binary."""
    size = layer.r * layer.dv * (1 if sequences < 8 else 8)
    return reduction_columns(size, layer.dv, processors)


def reduction_options(columns: int) -> dict[str, Any]:
    options = {"num_warps": 4, "num_stages": 1, "maxnreg": None}
    return {"COLUMNS": columns, "PARTS": min(64, 4096 // columns), **options}


def _precision(layer: LayerSpec, tf32: bool, work: str, hopper: bool) -> str:
    if not layer.float32:
        return "ieee"  # which says nothing about 16-bit operands
    if layer.split and layer.r <= MAX_SCALAR_HOPS:
        return "scalar"
    # Three TF32 products have float32's accuracy, and so have six in bfloat16. Those are faster
    # where an operand is transposed, which Hopper does by itself only in 16 bits. There, three in
    # bfloat16 also beat one in TF32, and are more accurate.
    transposes = work in ("backward", "product")
    if tf32:
        return "bf16x3" if transposes and hopper else "tf32"
    return "bf16x6" if transposes or layer.many_hops else "tf32x3"


@functools.lru_cache(maxsize=1024)
def kernel_options(
    layer: LayerSpec, row: Tiles, tf32: bool, work: str, hopper: bool
) -> dict[str, Any]:
    """The kernels' constants and compiler options. Callers share the result, and only read it."""
    precision = _precision(layer, tf32, work, hopper)
    least = 1 if precision == "scalar" else 16
    hops = tile_size(max(row.units, MAX_HOPS) if layer.many_hops else MAX_HOPS, layer.r, least)
    columns = tile_size(row.columns, layer.dv if work == "forward" else max(layer.d, layer.dv))
    if precision == "scalar":  # whose products are all held at once
        columns = min(columns, 64)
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
        "COMPUTED_STAGES": row.stages if layer.float32 else COMPUTED_STAGES,
        "num_warps": row.warps,
        "num_stages": row.stages,
        # Left to choose, ptxas spills a little to fit one more block.
        "maxnreg": None if work == "backward" else 255,
    }
