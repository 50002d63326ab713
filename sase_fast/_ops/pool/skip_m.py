"""When backward should do without M, as for short sequences with many hops.

Its δ = rowsum(dM ∘ M) is also rowsum(dA ∘ A). That takes two calls of the kernel, to dA and from
there, or one if whole sequences fit in a tile of the C++ kernel. Forward then writes M once, in h's
dtype, and the caller gets that.
"""

import math
from collections.abc import Sequence

from .types import Options

# To repay the second call, M must reach one of these pairs: a number of elements, and a ratio to
# A's. From 32 MiB on a lower ratio does, as malloc maps new pages for every copy of M.
MIN_SIZES_AND_RATIOS = {"cpp": ((1 << 19, 8), (1 << 23, 4)), "triton": ((100_000_000, 8),)}
MAX_TOKENS_PER_HOP = 2  # as the second call reads the tokens again

# Tiles of whole sequences are not full. Up to 96 tokens would fit, but only these limits gain.
MAX_TOKENS_IN_TILES, MIN_HOPS_PER_TOKEN = 48, 2


def sums_delta_in_tiles(options: Options, r: int, n: int) -> bool:
    """Whether one call of the kernel is enough. n is the padded length, or a packed total."""
    return options.backend == "cpp" and n <= MAX_TOKENS_IN_TILES and r >= MIN_HOPS_PER_TOKEN * n


def pays(options: Options, m: Sequence[int], scores: Sequence[int]) -> bool:
    """By the shapes of M and of the saved scores. The limits were timed on a CPU and an H100."""
    (sequences, r, _), (batch, _, n) = m, scores
    if sums_delta_in_tiles(options, r, n):
        return True
    if batch * n > MAX_TOKENS_PER_HOP * sequences * r:
        return False
    return any(
        math.prod(m) >= max(size, ratio * math.prod(scores))
        for size, ratio in MIN_SIZES_AND_RATIOS[options.backend]
    )
