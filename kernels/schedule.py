"""The choices that depend on a batch's size: which rows of the tile table, and which launches.

pool_kernel's tile holds tokens of one sequence, and its program makes the whole projection. Where
that wastes too much, hidden_kernel makes the projection first, as one GEMM over all tokens.
"""

import math
from typing import NamedTuple

from .tiles import NO_LIMIT, LayerSpec

SHORT_SEQUENCE = 64  # tokens
FEW_FLOAT32_TOKENS = 48  # for each multiprocessor
# The most weights that one program multiplies alone, while others would stand idle.
MAX_SHORT_WEIGHTS = {"short": 1 << 18, "float32 short": 1 << 15}

# These were fitted on an H100.
TIME_PER_TOKEN = {32: 1.9, 64: 1.15, 128: 1.0}  # of pool_kernel's projection, by its tile's tokens
FLOAT32_COST = 6  # of a multiplication, against one in 16 bits
LAUNCH_COST = 1 << 25  # in multiplications on each multiprocessor
MOVE_COST = 80  # of a number's trip to or from memory, in multiplications
MIN_FLOAT32_INTENSITY = 64  # from which the GEMM wins in float32 on full tiles too


class BatchSpec(NamedTuple):
    tokens: int  # padding included
    sequences: int
    masked: bool  # by a mask or lengths
    tf32: bool = False  # the call asks for it, so a float32 product is a third of the work

    @property
    def mean_length(self) -> float:
        return self.tokens / max(self.sequences, 1)


def _units(layer: LayerSpec) -> int:
    """The projection's width, with the gate's."""
    return layer.da * (2 if layer.gated else 1)


def rounded_up(size: float, step: int) -> int:
    return step * math.ceil(size / step)


def kinds(layer: LayerSpec, batch: BatchSpec, processors: int) -> dict[str, str]:
    """The table's row for each kind of work. "hidden" is there only if hidden_kernel is to run."""
    few_tokens = batch.tokens < 128 * processors
    forward = "short" if few_tokens or batch.mean_length <= SHORT_SEQUENCE else "long"
    hidden = "short" if few_tokens else "projection"
    backward, product, scores = "backward", "product", "scores"
    if layer.float32:
        few_tokens = batch.tokens < FEW_FLOAT32_TOKENS * processors
        hidden = "float32 short" if few_tokens else "float32 long"
        forward = "float32 sweep" if layer.split else hidden
        backward, product, scores = "float32 backward", "float32 product", "float32 product"
    if layer.many_hops:
        hidden = product if layer.float32 else hidden
        return {"hidden": hidden, "forward": scores, "backward": product, "product": product}
    found = {"forward": forward, "backward": backward, "product": product}
    wide = not layer.split and layer.d * _units(layer) > MAX_SHORT_WEIGHTS.get(forward, NO_LIMIT)
    return found | {"hidden": hidden} if wide or gemm_pays(layer, batch, processors) else found


def max_tile_tokens(batch: BatchSpec) -> int:
    """For a tile of one sequence's tokens. A larger one would be half empty."""
    return next((size for size in (32, SHORT_SEQUENCE) if batch.mean_length <= size), NO_LIMIT)


def gemm_pays(layer: LayerSpec, batch: BatchSpec, processors: int) -> bool:
    """Whether hidden_kernel repays its launch, writing and reading T, and reading h again."""
    n, tile = batch.mean_length, min(max_tile_tokens(batch), 128)
    if layer.split or n == 0:
        return False
    skips_padding = batch.masked and n > tile  # more of it than the GEMM does
    rows = n if skips_padding else rounded_up(n, tile)  # that pool_kernel multiplies
    slowdown = rows / n * TIME_PER_TOKEN[tile]  # against full tiles of 128 tokens
    tf32_speedup = 3 if batch.tf32 else 1
    cost = FLOAT32_COST / tf32_speedup if layer.float32 else 1
    weights = layer.d * _units(layer)
    work = batch.tokens * weights * slowdown * cost
    if work < LAUNCH_COST * processors:
        return False
    intensity = weights / (layer.d + 2 * layer.da)  # multiplications per extra number moved
    if layer.float32 and not skips_padding and intensity / tf32_speedup >= MIN_FLOAT32_INTENSITY:
        return True
    return intensity * (slowdown - 1) > MOVE_COST


def dh_in_two_steps(layer: LayerSpec, batch: BatchSpec, processors: int) -> bool:
    """Whether dZ w1 is a GEMM over all tokens too, which has to read and write dh again."""
    return batch.mean_length <= 32 and _units(layer) >= 256 and gemm_pays(layer, batch, processors)


def float32_fusion_pays(layer: LayerSpec, batch: BatchSpec, processors: int) -> bool:
    """Whether three TF32 products beat cuBLAS's float32.

    They are about a third faster on full tiles, in full waves of one for each multiprocessor. The
    limits were timed with the sm_90 rows, whose tiles have 32 and 128 tokens.
    """
    n = batch.mean_length
    if batch.tokens < FEW_FLOAT32_TOKENS * processors:  # fewer launches matter most here
        return batch.sequences * rounded_up(n, 32) <= 64 * processors
    tile = SHORT_SEQUENCE if n <= SHORT_SEQUENCE else 128
    blocks, rows = 1, batch.sequences * rounded_up(n, tile)
    if "hidden" in kinds(layer, batch, processors):
        blocks, rows = math.ceil(_units(layer) / 128), rounded_up(batch.tokens, 128)
    return blocks * batch.tokens >= 0.6 * rounded_up(blocks * rows, 128 * processors)
