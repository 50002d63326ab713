"""The forward kernels."""

import triton.language as tl

from .maths import MINUS_INF, dot, finite, narrow, nonzero, shares
from .scorer import add_bias, gated, load_attention, load_hidden, project, score_offsets
from .tokens import extent, jit_any_size, load_rows, locate, store_rows, tile, token_pointers


@jit_any_size
def pool_kernel(
    h: tl.tensor, h_batch: tl.tensor, h_token: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_token: tl.tensor,
    w1: tl.tensor, w2: tl.tensor, b1: tl.tensor, b2: tl.tensor, wg: tl.tensor, bg: tl.tensor,
    mask: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor, chunk: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor, hidden_drop: tl.tensor, shift: tl.tensor,
    part_m: tl.tensor, part_max: tl.tensor, part_sum: tl.tensor, part_gram: tl.tensor,
    scores: tl.tensor, hidden: tl.tensor,
    D: tl.constexpr, DA: tl.constexpr, R: tl.constexpr, DV: tl.constexpr,
    RELU: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, UNITS: tl.constexpr, COLUMNS: tl.constexpr,
    HOPS: tl.constexpr,
) -> None:  # fmt: skip
    """One chunk's partial result. With more hops than a block, T is read from hidden_kernel's."""
    dtype: tl.constexpr = h.dtype.element_ty
    BLOCKS: tl.constexpr = (R + HOPS - 1) // HOPS
    part = (tl.program_id(0) // BLOCKS).to(tl.int64)
    own_hops = tl.program_id(0) % BLOCKS * HOPS + tl.arange(0, HOPS)
    _, batch, start, end = locate(part, offsets, sequences, n, chunk)

    maximum = tl.full((HOPS,), MINUS_INF, tl.float32)
    total = tl.zeros((HOPS,), tl.float32)
    gram = tl.zeros((HOPS, HOPS), tl.float32)
    tiles_done = 0
    while start < end:
        positions, rows, real, any_real = tile(mask, batch, start, end, n, TOKENS)
        start += TOKENS
        if any_real:
            # A zero that the compiler cannot see through: addresses hoisted out of this loop
            # would spill registers.
            hops = own_hops + (tiles_done >> 31) * HOPS
            m_rows = part_m + (part * R + hops) * DV
            tokens = token_pointers(h, h_batch, h_token, batch, positions, D)
            s = tl.zeros((TOKENS, HOPS), tl.float32)
            for unit in range(0, DA, UNITS):
                # T = tanh(h w1ᵀ + b1)
                units = unit + tl.arange(0, UNITS)
                if BLOCKS == 1:
                    t, gate = project(
                        tokens, rows, real, units, w1, b1, wg, bg, hidden, seeds, input_drop,
                        D, DA, RELU, PRECISION, DEPTH,
                    )  # fmt: skip
                else:
                    t, gate = load_hidden(hidden, rows, real, units, wg, (DA + 15) // 16 * 16)
                if wg is not None or hidden_drop is not None:
                    t = narrow(gated(t, gate, rows, units, wg, seeds, hidden_drop), dtype)
                # Sᵀ = T w2ᵀ + b2
                s = dot(t, load_rows(w2 + hops * DA, hops < R, units, DA).T, s, PRECISION)
            s = add_bias(s, b2, hops, R)
            if shift is not None:
                added = tl.load(shift + rows, real, 0.0)
                s = narrow(s + added.to(tl.float32)[:, None], added.dtype).to(tl.float32)
            s = tl.where(real[:, None], s, MINUS_INF)
            if scores is not None:
                inside = real[:, None] & (hops < R)[None, :]
                tl.store(scores + score_offsets(batch, positions, hops, n, R), s, inside)

            # A = softmax(S) = E / ℓ. E is rounded before the division, so float16 cannot underflow.
            peak = tl.maximum(maximum, tl.max(s, 0))
            e = tl.exp(s - finite(peak)[None, :])
            earlier = shares(maximum, total, peak)
            maximum, total = peak, earlier + tl.sum(e, 0)
            keep, scale, e = earlier / nonzero(total), 1 / nonzero(total), narrow(e, dtype)

            # Mᵀ = hᵀ Aᵀ, this way round so that few hops still fill a matrix instruction.
            # A whole M would not fit in registers, so it is kept in the partial result.
            values = token_pointers(v, v_batch, v_token, batch, positions, DV)
            written = hops < R * tl.minimum(tiles_done, 1)
            tl.debug_barrier()  # other threads may have written what this one reads
            for column in range(0, DV, COLUMNS):
                columns = column + tl.arange(0, COLUMNS)
                m = tl.zeros((COLUMNS, HOPS), tl.float32)
                m = dot(load_rows(values, real, columns, DV).T, e, m, PRECISION).T * scale[:, None]
                m += load_rows(m_rows, written, columns, DV) * keep[:, None]
                store_rows(m_rows, hops < R, columns, DV, m)
            tiles_done += 1

            # G = A Aᵀ
            if part_gram is not None:
                new = dot(e.T, e, tl.zeros_like(gram), PRECISION)
                gram = gram * keep[:, None] * keep[None, :] + new * scale[:, None] * scale[None, :]

    own, inside_r = part * R + own_hops, own_hops < R
    if tiles_done == 0:
        for column in range(0, DV, COLUMNS):
            store_rows(part_m + own * DV, inside_r, column + tl.arange(0, COLUMNS), DV, 0.0)
    tl.store(part_max + own, maximum, inside_r)
    tl.store(part_sum + own, total, inside_r)
    if part_gram is not None:
        store_rows(part_gram + own * R, inside_r, own_hops, R, gram)


@jit_any_size
def hidden_kernel(
    h: tl.tensor, h_batch: tl.tensor, h_token: tl.tensor,
    w1: tl.tensor, b1: tl.tensor, wg: tl.tensor, bg: tl.tensor,
    mask: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor, hidden: tl.tensor,
    D: tl.constexpr, DA: tl.constexpr, RELU: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the hidden layer once, for many blocks of hops to read."""
    BLOCKS: tl.constexpr = (DA + UNITS - 1) // UNITS
    part = (tl.program_id(0) // BLOCKS).to(tl.int64)
    units = tl.program_id(0) % BLOCKS * UNITS + tl.arange(0, UNITS)
    _, batch, start, end = locate(part, offsets, sequences, n, TOKENS)
    positions, rows, real, any_real = tile(mask, batch, start, end, n, TOKENS)
    if any_real:
        tokens = token_pointers(h, h_batch, h_token, batch, positions, D)
        project(
            tokens, rows, real, units, w1, b1, wg, bg, hidden, seeds, input_drop,
            D, DA, RELU, PRECISION, DEPTH,
        )  # fmt: skip


@jit_any_size
def gram_kernel(
    h: tl.tensor, mask: tl.tensor, offsets: tl.tensor, n: tl.tensor,
    scores: tl.tensor, maximum: tl.tensor, total: tl.tensor, gram: tl.tensor,
    R: tl.constexpr, PRECISION: tl.constexpr, TOKENS: tl.constexpr, HOPS: tl.constexpr,
) -> None:  # fmt: skip
    """One block of G = A Aᵀ from the scores, for more hops than a block."""
    dtype: tl.constexpr = h.dtype.element_ty
    BLOCKS: tl.constexpr = (R + HOPS - 1) // HOPS
    sequence = (tl.program_id(0) // (BLOCKS * BLOCKS)).to(tl.int64)
    left = tl.program_id(0) // BLOCKS % BLOCKS * HOPS + tl.arange(0, HOPS)
    right = tl.program_id(0) % BLOCKS * HOPS + tl.arange(0, HOPS)
    batch, start, end = extent(sequence, offsets, n)
    block = tl.zeros((HOPS, HOPS), tl.float32)
    while start < end:
        positions, _rows, real, _any = tile(mask, batch, start, end, n, TOKENS)
        a = load_attention(scores, maximum, total, sequence, batch, positions, real, left, n, R)
        b = load_attention(scores, maximum, total, sequence, batch, positions, real, right, n, R)
        block = dot(narrow(a, dtype).T, narrow(b, dtype), block, PRECISION)
        start += TOKENS
    store_rows(gram + (sequence * R + left) * R, left < R, right, R, block)
