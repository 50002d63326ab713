"""Forward: one pass over the tokens with an online softmax, to scores and partial results."""

import triton.language as tl

from .maths import MINUS_INF, dot, finite, nonzero, rescale, round_to
from .scorer import activate, by_hop, finish_scores, project
from .tokens import any_of, jit_any_size, load_rows, locate, store_rows, tile, token_pointers


@jit_any_size
def pool_kernel(
    h: tl.tensor, h_batch: tl.tensor, h_token: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_token: tl.tensor,
    w1: tl.tensor, w2: tl.tensor, b1: tl.tensor, b2: tl.tensor, wg: tl.tensor, bg: tl.tensor,
    gate: tl.tensor, mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor,
    sequences: tl.tensor, n: tl.tensor, chunk: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor, hidden_drop: tl.tensor, shift: tl.tensor,
    part_m: tl.tensor, part_max: tl.tensor, part_sum: tl.tensor, part_gram: tl.tensor,
    statistics: tl.tensor, scores: tl.tensor, hidden: tl.tensor, t: tl.tensor,
    D: tl.constexpr, DA: tl.constexpr, R: tl.constexpr, DV: tl.constexpr, DA_ROW: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, UNITS: tl.constexpr, COLUMNS: tl.constexpr,
    HOPS: tl.constexpr, COMPUTED_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One chunk's partial result. `t` is hidden_kernel's, if that has run."""
    dtype: tl.constexpr = h.dtype.element_ty
    part, own_hops = tl.program_id(0).to(tl.int64), tl.arange(0, HOPS)
    sequence, batch, start, end = locate(part, offsets, sequences, n, chunk)

    maximum = tl.full((HOPS,), MINUS_INF, tl.float32)
    total = tl.zeros((HOPS,), tl.float32)
    gram = tl.zeros((HOPS, HOPS), tl.float32)
    tiles_done = 0
    while start < end:
        positions, rows, owned, real = tile(mask, lengths, offsets, sequence, start, end, n, TOKENS)
        start += TOKENS
        if any_of(real):
            # A zero that the compiler cannot see through: addresses hoisted out of this loop
            # would spill registers.
            zero = tiles_done >> 31
            hops = own_hops + zero * HOPS

            # Sᵀ = T w2ᵀ + b2
            s = tl.zeros((TOKENS, HOPS), tl.float32)
            if t is None:
                tokens = token_pointers(h, h_batch, h_token, batch, positions, D)
                for unit in tl.range(0, DA, UNITS, num_stages=COMPUTED_STAGES):
                    units = unit + tl.arange(0, UNITS)
                    w = load_rows(w2 + hops * DA, hops < R, units, DA)  # early, to hide its latency
                    z, zg = project(
                        tokens, rows, real, units, w1, b1, wg, bg, gate, seeds, input_drop,
                        D, DA, PRECISION, DEPTH, COMPUTED_STAGES,
                    )  # fmt: skip
                    block = activate(
                        z, zg, rows, real, units, hidden, seeds, hidden_drop, dtype,
                        DA, DA_ROW, GATED, ACTIVATION,
                    )  # fmt: skip
                    s = dot(block, w.T, s, PRECISION)
            else:
                for unit in range(0, DA, DEPTH):
                    units = unit + zero * DEPTH + tl.arange(0, DEPTH)
                    block = load_rows(t + rows * DA_ROW, real, units, DA_ROW)
                    s = dot(block, load_rows(w2 + hops * DA, hops < R, units, DA).T, s, PRECISION)
            s = finish_scores(s, b2, shift, rows, real, hops, R)
            if scores is not None:
                inside = owned[:, None] & (hops < R)[None, :]
                tl.store(by_hop(scores, batch, positions, hops, n, R), s, inside)

            # A = softmax(S) = E / ℓ. E is rounded before the division, so float16 cannot underflow.
            peak = tl.maximum(maximum, tl.max(s, 0))
            e = tl.exp(s - finite(peak)[None, :])
            earlier = rescale(maximum, total, peak)
            maximum, total = peak, earlier + tl.sum(e, 0)
            keep, scale, e = earlier / nonzero(total), 1 / nonzero(total), round_to(e, dtype)

            # G = A Aᵀ
            if part_gram is not None:
                exact: tl.constexpr = PRECISION == "tf32x3"  # whose six operands would spill
                new = dot(e.T, e, tl.zeros_like(gram), "ieee" if exact else PRECISION)
                gram = gram * keep[:, None] * keep[None, :] + new * scale[:, None] * scale[None, :]

            # M = A h. A whole M would not fit in registers, so it is kept in the partial result.
            if part_m is not None:
                values = token_pointers(v, v_batch, v_token, batch, positions, DV)
                m_rows = part_m + (part * R + hops) * DV
                written = hops < R * tl.minimum(tiles_done, 1)
                tl.debug_barrier()  # other threads may have written what this one reads
                for column in range(0, DV, COLUMNS):
                    columns = column + tl.arange(0, COLUMNS)
                    x = load_rows(values, real, columns, DV)
                    if dtype == tl.float32:  # Hopper's wgmma cannot transpose float32
                        m = dot(e.T, x, tl.zeros((HOPS, COLUMNS), tl.float32), PRECISION)
                    else:  # Mᵀ = hᵀ Aᵀ, so that few hops still fill a wgmma
                        m = dot(x.T, e, tl.zeros((COLUMNS, HOPS), tl.float32), PRECISION).T
                    m *= scale[:, None]
                    if part_m.dtype.element_ty == tl.float32:  # or else this tile is the sequence
                        m += load_rows(m_rows, written, columns, DV) * keep[:, None]
                    store_rows(m_rows, hops < R, columns, DV, round_to(m, part_m.dtype.element_ty))
            tiles_done += 1
        elif scores is not None:
            for hop in range(HOPS):  # one at a time, which takes few registers
                there = positions < tl.where(hop < R, end, 0)
                tl.store(scores + (batch * R + hop) * n + positions, MINUS_INF, there)

    own, inside_r = part * R + own_hops, own_hops < R
    if part_m is not None and tiles_done == 0:
        for column in range(0, DV, COLUMNS):
            store_rows(part_m + own * DV, inside_r, column + tl.arange(0, COLUMNS), DV, 0.0)
    if part_max is not None and statistics != 0:
        tl.store(part_max + own, maximum, inside_r)
        tl.store(part_sum + own, total, inside_r)
    if part_gram is not None:
        store_rows(part_gram + own * R, inside_r, own_hops, R, gram)
