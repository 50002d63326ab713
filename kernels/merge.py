"""Merging a sequence's partial results, in a fixed order.

With w_c the share of part c in a hop's softmax sum, M = Σ w_c M_c and G = Σ (w_c w_cᵀ) ∘ G_c.
"""

import triton
import triton.language as tl

from .maths import MINUS_INF, nonzero, rescale, round_to
from .tokens import first_part, jit_any_size, load_rows


@triton.jit
def _load(
    part_max: tl.tensor, part_sum: tl.tensor, first: tl.tensor, last: tl.tensor,
    hops: tl.tensor, R: tl.constexpr, PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Max and sum, [PARTS, hops]. Parts past the last look empty."""
    ids = first + tl.arange(0, PARTS)
    at, inside = ids[:, None] * R + hops[None, :], (ids < last)[:, None] & (hops < R)[None, :]
    return tl.load(part_max + at, inside, MINUS_INF), tl.load(part_sum + at, inside, 0.0)


@triton.jit
def _statistics(
    part_max: tl.tensor, part_sum: tl.tensor, first: tl.tensor, last: tl.tensor,
    hops: tl.tensor, R: tl.constexpr, PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    maximum = tl.full(hops.shape, MINUS_INF, tl.float32)
    total = tl.zeros(hops.shape, tl.float32)
    while first < last:
        maxima, sums = _load(part_max, part_sum, first, last, hops, R, PARTS)
        peak = tl.maximum(maximum, tl.max(maxima, 0))
        total = rescale(maximum, total, peak) + tl.sum(rescale(maxima, sums, peak[None, :]), 0)
        maximum = peak
        first += PARTS
    return maximum, total


@triton.jit
def _weights(
    part_max: tl.tensor, part_sum: tl.tensor, first: tl.tensor, last: tl.tensor,
    hops: tl.tensor, peak: tl.tensor, whole: tl.tensor, R: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    maxima, sums = _load(part_max, part_sum, first, last, hops, R, PARTS)
    share, divisor = rescale(maxima, sums, peak[None, :]), nonzero(whole)[None, :]
    return tl.where(share == divisor, 1.0, share / divisor)  # a GPU's x / x may not be 1


@jit_any_size
def merge_kernel(
    part_m: tl.tensor, part_max: tl.tensor, part_sum: tl.tensor, part_gram: tl.tensor,
    m: tl.tensor, maximum: tl.tensor, total: tl.tensor, gram: tl.tensor,
    offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor, chunk: tl.tensor, parts: tl.tensor,
    statistics: tl.tensor, R: tl.constexpr, DV: tl.constexpr,
    PARTS: tl.constexpr, COLUMNS: tl.constexpr, HOPS: tl.constexpr,
) -> None:  # fmt: skip
    """A block of one row of M. A row's first block also writes max, sum and its row of G."""
    BLOCKS: tl.constexpr = 1 if part_m is None else (DV + COLUMNS - 1) // COLUMNS
    row, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    sequence, hop = row // R, row % R + tl.arange(0, 1)
    first = first_part(sequence, offsets, sequences, n, chunk)
    last = tl.minimum(first_part(sequence + 1, offsets, sequences, n, chunk), parts)
    peak, whole = _statistics(part_max, part_sum, first, last, hop, R, 8 * PARTS)

    if part_m is not None:
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        terms, at = tl.zeros((PARTS, COLUMNS), tl.float32), first
        while at < last:
            ids = at + tl.arange(0, PARTS)
            w = _weights(part_max, part_sum, at, last, hop, peak, whole, R, PARTS)
            terms += w * load_rows(part_m + (ids * R + hop) * DV, ids < last, columns, DV)
            at += PARTS
        merged = round_to(tl.sum(terms, 0), m.dtype.element_ty)
        tl.store(m + row * DV + columns, merged, columns < DV)

    if (block == 0) & (statistics != 0):
        tl.store(maximum + sequence * R + hop, peak)
        tl.store(total + sequence * R + hop, whole)
    if part_gram is not None and block == 0:
        hops = tl.arange(0, HOPS)
        peaks, wholes = _statistics(part_max, part_sum, first, last, hops, R, PARTS)
        g_row = tl.zeros((HOPS,), tl.float32)
        while first < last:
            rows = first + tl.arange(0, PARTS)
            g = load_rows(part_gram + (rows * R + hop) * R, rows < last, hops, R)
            g *= _weights(part_max, part_sum, first, last, hop, peak, whole, R, PARTS)
            g *= _weights(part_max, part_sum, first, last, hops, peaks, wholes, R, PARTS)
            g_row += tl.sum(g, 0)
            first += PARTS
        tl.store(gram + row * R + hops, g_row, hops < R)
