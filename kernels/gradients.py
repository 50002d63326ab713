"""The backward kernels. Each program has a tile of tokens and a block of columns to itself."""

import triton
import triton.language as tl

from .maths import dot, dropout_factors, normal_cdf, round_to
from .scorer import by_hop, gated, load_exponentials, load_hidden, store_hidden
from .tokens import any_of, jit_any_size, load_rows, own_rows, own_tile, store_rows, token_pointers


@jit_any_size
def score_gradient_kernel(
    v: tl.tensor, v_batch: tl.tensor, v_token: tl.tensor,
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    scores: tl.tensor, maximum: tl.tensor, total: tl.tensor,
    dm: tl.tensor, q: tl.tensor, delta: tl.tensor, dscores: tl.tensor, dattention: tl.tensor,
    attention: tl.tensor, ds: tl.tensor, real_rows: tl.tensor,
    grad_scores: tl.tensor, grad_attention: tl.tensor,
    R: tl.constexpr, R_ROW: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, HOPS: tl.constexpr, HOP_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes Aᵀ, and dSᵀ = Aᵀ ∘ (h dMᵀ + Aᵀ Q + dAᵀ − δ) plus the gradient that arrives on S.

    A backward that stops at S or A gets dS or dM hᵀ + Q A instead, [B, r, n] in float32.
    """
    dtype: tl.constexpr = v.dtype.element_ty
    wants_ds: tl.constexpr = ds is not None or grad_scores is not None
    sequence, batch, positions, rows, owned, real, hops = own_tile(
        mask, lengths, offsets, sequences, n, TOKENS, R, HOPS
    )
    if real_rows is not None and tl.min(hops) == 0:
        tl.store(real_rows + rows, real, owned)
    if any_of(real):
        own, inside = sequence * R + hops, real[:, None] & (hops < R)[None, :]
        da = tl.zeros((TOKENS, HOPS), tl.float32)
        if wants_ds or grad_attention is not None:
            if dm is not None:
                values = token_pointers(v, v_batch, v_token, batch, positions, DV)
                for k in range(0, DV, DEPTH):
                    columns = k + tl.arange(0, DEPTH)
                    dm_block = load_rows(dm + own * DV, hops < R, columns, DV)
                    da = dot(load_rows(values, real, columns, DV), dm_block.T, da, PRECISION)
            if q is not None:
                for k in tl.range(0, R, HOP_DEPTH, num_stages=1):  # its operand is computed
                    others = k + tl.arange(0, HOP_DEPTH)
                    _e, b = load_exponentials(
                        scores, maximum, total, sequence, batch, positions, real, others, n, R
                    )
                    q_block = load_rows(q + own * R, hops < R, others, R)
                    da = dot(round_to(b, dtype), q_block.T, da, PRECISION)
        if grad_attention is not None:
            tl.store(by_hop(grad_attention, batch, positions, hops, n, R), da, inside)

        _, a = load_exponentials(
            scores, maximum, total, sequence, batch, positions, real, hops, n, R
        )
        if attention is not None:
            store_rows(attention + rows * R_ROW, real, hops, R_ROW, round_to(a, dtype))
        if wants_ds:
            if dattention is not None:
                arriving = tl.load(by_hop(dattention, batch, positions, hops, n, R), inside, 0.0)
                da += tl.where(a == 0, 0.0, arriving.to(tl.float32))
            grad = a * (da - tl.load(delta + own, hops < R, 0.0)[None, :])
            if dscores is not None:
                grad += tl.load(by_hop(dscores, batch, positions, hops, n, R), inside, 0.0)
            if ds is not None:
                store_rows(ds + rows * R_ROW, real, hops, R_ROW, round_to(grad, dtype))
            else:
                tl.store(by_hop(grad_scores, batch, positions, hops, n, R), grad, inside)

    padding = (owned & ~real)[:, None] & (hops < R)[None, :]
    if grad_attention is not None:
        tl.store(by_hop(grad_attention, batch, positions, hops, n, R), 0.0, padding)
    if grad_scores is not None:
        tl.store(by_hop(grad_scores, batch, positions, hops, n, R), 0.0, padding)


@jit_any_size
def hidden_gradient_kernel(
    w2: tl.tensor,
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    seeds: tl.tensor, hidden_drop: tl.tensor, hidden: tl.tensor, ds: tl.tensor,
    t: tl.tensor, dz: tl.tensor, dprojection: tl.tensor, dgate: tl.tensor,
    DA: tl.constexpr, DA_ROW: tl.constexpr, R: tl.constexpr, R_ROW: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, UNITS: tl.constexpr, HOP_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Takes dT = dSᵀ w2 back through dropout, gate and activation. Writes T if asked.

    The result goes to the workspace `dz`, or on the split route to the caller's two gradients.
    """
    dtype: tl.constexpr = w2.dtype.element_ty
    _, _, _, rows, owned, real, units = own_tile(
        mask, lengths, offsets, sequences, n, TOKENS, DA, UNITS
    )
    first = tl.zeros((TOKENS, UNITS), dtype)
    second = first
    if any_of(real):
        dt = tl.zeros((TOKENS, UNITS), tl.float32)
        if dz is not None or dprojection is not None or dgate is not None:
            for k in range(0, R, HOP_DEPTH):
                hops = k + tl.arange(0, HOP_DEPTH)
                w = load_rows(w2 + hops * DA, hops < R, units, DA)
                dt = dot(load_rows(ds + rows * R_ROW, real, hops, R_ROW), w, dt, PRECISION)
        u, opened = load_hidden(hidden, rows, real, units, GATED, DA_ROW)
        if ACTIVATION == "gelu":  # u is its input
            z = u.to(tl.float32)
            below = normal_cdf(z)
            u = round_to(z * below, dtype)
        if t is not None:
            product = gated(u, opened, rows, units, seeds, hidden_drop, GATED)
            store_rows(t + rows * DA_ROW, real, units, DA_ROW, round_to(product, dtype))
        du = gated(dt, opened, rows, units, seeds, hidden_drop, GATED)
        du, value = tl.where(real[:, None], du, 0.0), u.to(tl.float32)
        if ACTIVATION == "relu":
            first = round_to(tl.where(value <= 0, 0.0, du), dtype)
        elif ACTIVATION == "gelu":
            first = round_to(du * (below + z * tl.exp(-0.5 * z * z) * 0.3989422804014327), dtype)
        else:
            first = round_to(du * (1 - value * value), dtype)
        second = round_to(du * value * (1 - opened.to(tl.float32)), dtype)
        if dz is not None:
            store_hidden(dz, rows, real, units, first, second, GATED, DA_ROW)
    if dprojection is not None:
        store_rows(dprojection + rows * DA, owned, units, DA, first)
    if dgate is not None:
        store_rows(dgate + rows * DA, owned, units, DA, second)


@triton.jit
def _add_product(
    total: tl.tensor, tokens: tl.tensor, real: tl.tensor, weight: tl.tensor, columns: tl.tensor,
    INNER: tl.constexpr, ROW: tl.constexpr, WIDTH: tl.constexpr,
    STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """total + x weight. `tokens` points at x's rows of ROW numbers; weight is [INNER, WIDTH]."""
    for k in range(0, INNER, STEP):
        inner = k + tl.arange(0, STEP)
        x = load_rows(tokens, real, inner, ROW)
        w = load_rows(weight + inner * WIDTH, inner < INNER, columns, WIDTH)
        total = dot(x, w, total, PRECISION)
    return total


@jit_any_size
def input_gradient_kernel(
    w1: tl.tensor, wg: tl.tensor,
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor,
    dz: tl.tensor, attention: tl.tensor, dm: tl.tensor, addend: tl.tensor, dx: tl.tensor,
    WIDTH: tl.constexpr, DA: tl.constexpr, DA_ROW: tl.constexpr,
    R: tl.constexpr, R_ROW: tl.constexpr, GATED: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, HOP_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """dh = dZ w1 + Aᵀ dM + addend, of which any term may be absent.

    Only dM belongs to a sequence. Without that term, the tiles and the grid are own_rows's.
    """
    dtype: tl.constexpr = dx.dtype.element_ty
    if attention is None:
        _, _, rows, owned, real, columns = own_rows(
            mask, lengths, offsets, sequences, n, TOKENS, WIDTH, COLUMNS
        )
    else:
        sequence, _, _, rows, owned, real, columns = own_tile(
            mask, lengths, offsets, sequences, n, TOKENS, WIDTH, COLUMNS
        )
    if any_of(real):
        grad = tl.zeros((TOKENS, COLUMNS), tl.float32)
        if dz is not None:
            # A loop for each weight. For sm_100, Triton 3.6 to 3.8 miscompile a loop with two dots
            # into one accumulator: they read it before the first has finished (triton#10821).
            units = dz + rows * (2 * DA_ROW if GATED else DA_ROW)
            grad = _add_product(grad, units, real, w1, columns, DA, DA_ROW, WIDTH, DEPTH, PRECISION)
            if GATED:
                grad = _add_product(
                    grad, units + DA_ROW, real, wg, columns, DA, DA_ROW, WIDTH, DEPTH, PRECISION
                )
            if input_drop is not None:
                grad *= dropout_factors(seeds, input_drop, rows, columns)
        if attention is not None:
            hops, own_dm = attention + rows * R_ROW, dm + sequence * R * WIDTH
            grad = _add_product(
                grad, hops, real, own_dm, columns, R, R_ROW, WIDTH, HOP_DEPTH, PRECISION
            )
        if addend is not None:
            grad += load_rows(addend + rows * WIDTH, real, columns, WIDTH)
        grad = tl.where(real[:, None], grad, 0.0)  # a NaN in dM or a weight would reach padding
        store_rows(dx + rows * WIDTH, owned, columns, WIDTH, round_to(grad, dtype))
    else:
        store_rows(dx + rows * WIDTH, owned, columns, WIDTH, tl.zeros((TOKENS, COLUMNS), dtype))
