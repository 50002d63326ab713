"""The backward kernels. Each program has a tile of tokens and a block of columns to itself."""

import triton
import triton.language as tl

from .maths import dot, dropout_factors, narrow
from .scorer import gated, load_attention, load_hidden, load_keys, score_offsets, store_hidden
from .tokens import jit_any_size, load_rows, locate, store_rows, tile, token_pointers


@triton.jit
def _assignment(
    mask: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Neighbouring programs share a tile, and so find it in the cache."""
    BLOCKS: tl.constexpr = (WIDTH + STEP - 1) // STEP
    part = (tl.program_id(0) // BLOCKS).to(tl.int64)
    sequence, batch, start, end = locate(part, offsets, sequences, n, TOKENS)
    positions, rows, real, any_real = tile(mask, batch, start, end, n, TOKENS)
    columns = tl.program_id(0) % BLOCKS * STEP + tl.arange(0, STEP)
    return sequence, batch, positions, rows, real, any_real, columns


@jit_any_size
def score_gradient_kernel(
    v: tl.tensor, v_batch: tl.tensor, v_token: tl.tensor,
    mask: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    scores: tl.tensor, maximum: tl.tensor, total: tl.tensor,
    dm: tl.tensor, q: tl.tensor, delta: tl.tensor, dscores: tl.tensor,
    attention: tl.tensor, ds: tl.tensor,
    R: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, HOPS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes Aᵀ, and dSᵀ = Aᵀ ∘ (h dMᵀ + Aᵀ Q − δ) plus the gradient that arrives on S."""
    dtype: tl.constexpr = v.dtype.element_ty
    PADDED: tl.constexpr = (R + 15) // 16 * 16
    sequence, batch, positions, rows, real, any_real, hops = _assignment(
        mask, offsets, sequences, n, TOKENS, R, HOPS
    )
    if any_real:
        own = sequence * R + hops
        a = load_attention(scores, maximum, total, sequence, batch, positions, real, hops, n, R)
        if attention is not None:
            store_rows(attention + rows * PADDED, real, hops, PADDED, narrow(a, dtype))
        if ds is not None:
            values = token_pointers(v, v_batch, v_token, batch, positions, DV)
            da = tl.zeros((TOKENS, HOPS), tl.float32)
            for k in range(0, DV, DEPTH):
                columns = k + tl.arange(0, DEPTH)
                dm_block = load_rows(dm + own * DV, hops < R, columns, DV)
                da = dot(load_rows(values, real, columns, DV), dm_block.T, da, PRECISION)
            if q is not None:
                for k in tl.range(0, R, HOPS, num_stages=1):  # prefetching would not fit sm_86
                    others = k + tl.arange(0, HOPS)
                    b = load_attention(
                        scores, maximum, total, sequence, batch, positions, real, others, n, R
                    )
                    q_block = narrow(load_rows(q + own * R, hops < R, others, R), dtype)
                    da = dot(narrow(b, dtype), q_block.T, da, PRECISION)
            grad = a * (da - tl.load(delta + own, hops < R, 0.0)[None, :])
            if dscores is not None:
                inside = real[:, None] & (hops < R)[None, :]
                grad += tl.load(dscores + score_offsets(batch, positions, hops, n, R), inside, 0.0)
            store_rows(ds + rows * PADDED, real, hops, PADDED, narrow(grad, dtype))


@jit_any_size
def hidden_gradient_kernel(
    w2: tl.tensor, wg: tl.tensor,
    mask: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    seeds: tl.tensor, hidden_drop: tl.tensor,
    hidden: tl.tensor, ds: tl.tensor, t: tl.tensor, dz: tl.tensor,
    DA: tl.constexpr, R: tl.constexpr, RELU: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, UNITS: tl.constexpr, HOPS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes dT = dSᵀ w2 back through dropout, gate and activation to dZ. Writes T if asked."""
    dtype: tl.constexpr = w2.dtype.element_ty
    PADDED: tl.constexpr = (DA + 15) // 16 * 16
    PADDED_R: tl.constexpr = (R + 15) // 16 * 16
    _, _, _, rows, real, any_real, units = _assignment(
        mask, offsets, sequences, n, TOKENS, DA, UNITS
    )
    if any_real:
        u, gate = load_hidden(hidden, rows, real, units, wg, PADDED)
        if t is not None:
            product = gated(u, gate, rows, units, wg, seeds, hidden_drop)
            store_rows(t + rows * PADDED, real, units, PADDED, narrow(product, dtype))
        if dz is not None:
            dt = tl.zeros((TOKENS, UNITS), tl.float32)
            for k in range(0, R, HOPS):
                hops = k + tl.arange(0, HOPS)
                w = load_rows(w2 + hops * DA, hops < R, units, DA)
                dt = dot(load_rows(ds + rows * PADDED_R, real, hops, PADDED_R), w, dt, PRECISION)
            du, value = gated(dt, gate, rows, units, wg, seeds, hidden_drop), u.to(tl.float32)
            first = tl.where(value <= 0, 0.0, du) if RELU else du * (1 - value * value)
            second = narrow(du * value * (1 - gate.to(tl.float32)), dtype)
            store_hidden(dz, rows, real, units, narrow(first, dtype), second, wg, PADDED)


@jit_any_size
def input_gradient_kernel(
    w1: tl.tensor, wg: tl.tensor,
    mask: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor,
    dz: tl.tensor, attention: tl.tensor, dm: tl.tensor, dx: tl.tensor,
    WIDTH: tl.constexpr, DA: tl.constexpr, R: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, HOPS: tl.constexpr,
) -> None:  # fmt: skip
    """dh = dZ w1 + Aᵀ dM. With separate values it runs once for each term."""
    PADDED: tl.constexpr = (DA + 15) // 16 * 16
    PADDED_R: tl.constexpr = (R + 15) // 16 * 16
    sequence, _, _, rows, real, any_real, columns = _assignment(
        mask, offsets, sequences, n, TOKENS, WIDTH, COLUMNS
    )
    if any_real:
        grad = tl.zeros((TOKENS, COLUMNS), tl.float32)
        if dz is not None:
            for k in range(0, DA, DEPTH):
                units = k + tl.arange(0, DEPTH)
                first, second = load_hidden(dz, rows, real, units, wg, PADDED)
                w = load_rows(w1 + units * WIDTH, units < DA, columns, WIDTH)
                grad = dot(first, w, grad, PRECISION)
                if wg is not None:
                    w = load_rows(wg + units * WIDTH, units < DA, columns, WIDTH)
                    grad = dot(second, w, grad, PRECISION)
            if input_drop is not None:
                grad *= dropout_factors(seeds, input_drop, rows, columns)
        if attention is not None:
            for k in range(0, R, HOPS):
                hops = k + tl.arange(0, HOPS)
                a = load_rows(attention + rows * PADDED_R, real, hops, PADDED_R)
                dm_block = load_rows(dm + (sequence * R + hops) * WIDTH, hops < R, columns, WIDTH)
                grad = dot(a, dm_block, grad, PRECISION)
        store_rows(dx + rows * WIDTH, real, columns, WIDTH, narrow(grad, dx.dtype.element_ty))


@jit_any_size
def keys_kernel(
    h: tl.tensor, h_batch: tl.tensor, h_token: tl.tensor,
    mask: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor, keys: tl.tensor,
    D: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The scorer's copy of h for cuBLAS, which would multiply a NaN in the padding by zero."""
    _, batch, positions, rows, real, _, columns = _assignment(
        mask, offsets, sequences, n, TOKENS, D, DEPTH
    )
    tokens = token_pointers(h, h_batch, h_token, batch, positions, D)
    x = load_keys(tokens, rows, real, columns, seeds, input_drop, D)
    store_rows(keys + rows * D, real if mask is None else positions < n, columns, D, x)
