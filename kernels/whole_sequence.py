"""What needs a whole sequence's statistics: A and P in forward, Q, δ and db2 in backward."""

import triton
import triton.language as tl

from .maths import MINUS_INF, finite, nonzero, round_to
from .scorer import by_hop, load_exponentials
from .tokens import batch_of, jit_any_size, load_rows, own_tile, real_extent, store_rows, tile


@jit_any_size
def attention_kernel(
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    scores: tl.tensor, maximum: tl.tensor, total: tl.tensor,
    attention: tl.tensor, exponentials: tl.tensor,
    R: tl.constexpr, R_ROW: tl.constexpr, TOKENS: tl.constexpr, HOPS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes A [B, r, n] for the caller, and Eᵀ [B n, r] for product_kernel."""
    sequence, batch, positions, rows, owned, real, hops = own_tile(
        mask, lengths, offsets, sequences, n, TOKENS, R, HOPS
    )
    e, a = load_exponentials(scores, maximum, total, sequence, batch, positions, real, hops, n, R)
    if attention is not None:
        a, inside = round_to(a, attention.dtype.element_ty), owned[:, None] & (hops < R)[None, :]
        tl.store(by_hop(attention, batch, positions, hops, n, R), a, inside)
    if exponentials is not None:
        e = round_to(e, exponentials.dtype.element_ty)
        store_rows(exponentials + rows * R_ROW, real, hops, R_ROW, e)


@jit_any_size
def penalty_kernel(
    gram: tl.tensor, penalty: tl.tensor, R: tl.constexpr, HOPS: tl.constexpr
) -> None:
    """‖G − I‖² over one block of one sequence's rows."""
    BLOCKS: tl.constexpr = (R + HOPS - 1) // HOPS
    sequence = (tl.program_id(0) // BLOCKS).to(tl.int64)
    hops = tl.program_id(0) % BLOCKS * HOPS + tl.arange(0, HOPS)
    squares = tl.zeros((HOPS, HOPS), tl.float32)
    for k in range(0, R, HOPS):
        others = k + tl.arange(0, HOPS)
        g = load_rows(gram + (sequence * R + hops) * R, hops < R, others, R)
        g -= tl.where((hops[:, None] == others[None, :]) & (hops < R)[:, None], 1.0, 0.0)
        squares += g * g
    tl.store(penalty + tl.program_id(0), tl.sum(squares))


@triton.jit
def _gram_terms(
    gram: tl.tensor, dgram: tl.tensor, dpenalty: tl.tensor, q: tl.tensor, row: tl.tensor,
    R: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Writes a row of Q = dG + dGᵀ + 4 dP (G − I), and returns the terms of its product with G."""
    sequence, hop, terms = row // R, row % R, tl.zeros((STEP,), tl.float32)
    for k in range(0, R, STEP):
        others = k + tl.arange(0, STEP)
        g = tl.load(gram + row * R + others, others < R, 0.0)
        q_row = tl.zeros((STEP,), tl.float32)
        if dgram is not None:
            q_row += tl.load(dgram + row * R + others, others < R, 0.0)
            q_row += tl.load(dgram + (sequence * R + others) * R + hop, others < R, 0.0)
        if dpenalty is not None:
            q_row += 4 * tl.load(dpenalty + sequence) * (g - tl.where(others == hop, 1.0, 0.0))
        rounded = round_to(q_row, q.dtype.element_ty)
        tl.store(q + row * R + others, rounded, others < R)
        terms += g * rounded.to(tl.float32)
    return terms


@triton.jit
def _sum_of_real(
    x: tl.tensor, mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, n: tl.tensor,
    row: tl.tensor, R: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of one sequence's and hop's row of x [B, r, n]."""
    start, end = real_extent(row // R, lengths, offsets, n)
    batch, terms = batch_of(row // R, offsets), tl.zeros((STEP,), tl.float32)
    while start < end:
        positions, _, _, real = tile(mask, lengths, offsets, row // R, start, end, n, STEP)
        terms += tl.load(x + (batch * R + row % R) * n + positions, real, 0.0)
        start += STEP
    return tl.sum(terms)


@jit_any_size
def delta_kernel(
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, n: tl.tensor,
    m: tl.tensor, maximum: tl.tensor, total: tl.tensor, gram: tl.tensor, scores: tl.tensor,
    dm: tl.tensor, dsum: tl.tensor, dgram: tl.tensor, dscores: tl.tensor, dattention: tl.tensor,
    dpenalty: tl.tensor, q: tl.tensor, delta: tl.tensor, part_db2: tl.tensor,
    R: tl.constexpr, DV: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One hop's δ = dM · M + G · Q + dA · A − ℓ dℓ, and its sequence's share of b2's gradient.

    A softmax ignores b2, so that share is ℓ dℓ plus the sum of what arrives on S. In a sum of dS,
    the other terms would cancel only as far as the products' operands are exact.
    """
    row = tl.program_id(0).to(tl.int64)
    terms = tl.zeros((STEP,), tl.float32)
    if dm is not None:
        for k in range(0, DV, STEP):
            columns = k + tl.arange(0, STEP)
            arriving = tl.load(dm + row * DV + columns, columns < DV, 0.0).to(tl.float32)
            terms += arriving * tl.load(m + row * DV + columns, columns < DV, 0.0)
    if q is not None:
        terms += _gram_terms(gram, dgram, dpenalty, q, row, R, STEP)
    if dattention is not None:
        start, end = real_extent(row // R, lengths, offsets, n)
        before = (batch_of(row // R, offsets) * R + row % R) * n
        peak, divisor = finite(tl.load(maximum + row)), nonzero(tl.load(total + row))
        while start < end:  # a masked token's score is −inf
            positions = start + tl.arange(0, STEP)
            s = tl.load(scores + before + positions, positions < end, MINUS_INF)
            a = tl.where(s == MINUS_INF, 0.0, tl.exp(s - peak) / divisor)
            da = tl.load(dattention + before + positions, positions < end, 0.0)
            terms += tl.where(a == 0, 0.0, a * da.to(tl.float32))
            start += STEP
    result, softmax_sum = tl.sum(terms), tl.load(total + row)
    db2 = tl.where(softmax_sum == 0, 0.0, 0.0 * result)  # keeps a NaN, as the other gradients do
    if dsum is not None:
        through_sum = softmax_sum * tl.load(dsum + row)
        result, db2 = result - through_sum, db2 + through_sum
    tl.store(delta + row, result)
    if part_db2 is not None:
        if dscores is not None:
            db2 += _sum_of_real(dscores, mask, lengths, offsets, n, row, R, STEP)
        tl.store(part_db2 + row, db2)
