"""The scorer's two layers as plain GEMMs, for calls that pool_kernel would do badly alone."""

import triton.language as tl

from .maths import dot, finite
from .scorer import activate, by_hop, finish_scores, project
from .tokens import any_of, jit_any_size, load_rows, own_rows, own_tile, store_rows, token_pointers


@jit_any_size
def hidden_kernel(
    h: tl.tensor, h_batch: tl.tensor, h_token: tl.tensor,
    w1: tl.tensor, b1: tl.tensor, wg: tl.tensor, bg: tl.tensor, gate: tl.tensor,
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor, hidden_drop: tl.tensor,
    hidden: tl.tensor, t: tl.tensor,
    D: tl.constexpr, DA: tl.constexpr, DA_ROW: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, UNITS: tl.constexpr, COMPUTED_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes T, for pool_kernel or score_kernel."""
    batch, positions, rows, owned, real, units = own_rows(
        mask, lengths, offsets, sequences, n, TOKENS, DA, UNITS
    )
    if offsets is not None:  # they are not checked, so a sequence may reach any token
        real = owned
    if any_of(real):
        tokens = token_pointers(h, h_batch, h_token, batch, positions, D)
        z, zg = project(
            tokens, rows, real, units, w1, b1, wg, bg, gate, seeds, input_drop,
            D, DA, PRECISION, DEPTH, COMPUTED_STAGES,
        )  # fmt: skip
        block = activate(
            z, zg, rows, real, units, hidden, seeds, hidden_drop, h.dtype.element_ty,
            DA, DA_ROW, GATED, ACTIVATION,
        )  # fmt: skip
        store_rows(t + rows * DA_ROW, real, units, DA_ROW, block)


@jit_any_size
def score_kernel(
    t: tl.tensor, w2: tl.tensor, b2: tl.tensor, shift: tl.tensor,
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    scores: tl.tensor, part_max: tl.tensor, part_sum: tl.tensor,
    DA: tl.constexpr, DA_ROW: tl.constexpr, R: tl.constexpr, PRECISION: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, HOPS: tl.constexpr,
) -> None:  # fmt: skip
    """For many hops. Writes S = w2 Tᵀ + b2, and the softmax's max and sum over this tile."""
    _, batch, positions, rows, owned, real, hops = own_tile(
        mask, lengths, offsets, sequences, n, TOKENS, R, HOPS
    )
    s = tl.zeros((HOPS, TOKENS), tl.float32)  # so that a hop's max and sum stay within one warp
    if any_of(real):
        for unit in range(0, DA, DEPTH):
            units = unit + tl.arange(0, DEPTH)
            block = load_rows(t + rows * DA_ROW, real, units, DA_ROW)
            s = dot(load_rows(w2 + hops * DA, hops < R, units, DA), block.T, s, PRECISION)
    s = finish_scores(s.T, b2, shift, rows, real, hops, R)
    tl.store(by_hop(scores, batch, positions, hops, n, R), s, owned[:, None] & (hops < R)[None, :])
    if part_max is not None:
        own, peak = (tl.program_id(0) // tl.cdiv(R, HOPS)).to(tl.int64) * R + hops, tl.max(s, 0)
        tl.store(part_max + own, peak, hops < R)
        tl.store(part_sum + own, tl.sum(tl.exp(s - finite(peak)[None, :]), 0), hops < R)
