"""From tokens to T, and from saved scores to A, for forward and backward alike."""

import triton
import triton.language as tl

from .maths import MINUS_INF, dot, dropout_factors, finite, narrow, nonzero, tanh
from .tokens import load_rows, store_rows


@triton.jit
def load_keys(
    tokens: tl.tensor, rows: tl.tensor, real: tl.tensor, columns: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scorer's copy of h. Masked tokens are not read."""
    x = load_rows(tokens, real, columns, D)
    if input_drop is not None:
        x = narrow(x.to(tl.float32) * dropout_factors(seeds, input_drop, rows, columns), x.dtype)
    return x


@triton.jit
def add_bias(z: tl.tensor, bias: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if bias is not None:
        z += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]
    return z


@triton.jit
def project(
    tokens: tl.tensor, rows: tl.tensor, real: tl.tensor, units: tl.tensor,
    w1: tl.tensor, b1: tl.tensor, wg: tl.tensor, bg: tl.tensor, hidden: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor,
    D: tl.constexpr, DA: tl.constexpr, RELU: tl.constexpr, PRECISION: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """tanh(h w1ᵀ + b1) and sigmoid(h wgᵀ + bg), [tokens, units], rounded as they are saved."""
    dtype: tl.constexpr = w1.dtype.element_ty
    PADDED: tl.constexpr = (DA + 15) // 16 * 16
    z = tl.zeros((rows.shape[0], units.shape[0]), tl.float32)
    zg = z
    for k in range(0, D, DEPTH):
        columns = k + tl.arange(0, DEPTH)
        x = load_keys(tokens, rows, real, columns, seeds, input_drop, D)
        z = dot(x, load_rows(w1 + units * D, units < DA, columns, D).T, z, PRECISION)
        if wg is not None:
            zg = dot(x, load_rows(wg + units * D, units < DA, columns, D).T, zg, PRECISION)

    z = add_bias(z, b1, units, DA)
    z = tl.where(z < 0, 0.0, z) if RELU else tanh(z, dtype)
    u = narrow(tl.where((units < DA)[None, :], z, 0.0), dtype)
    gate = u
    if wg is not None:
        zg = 1 / (1 + tl.exp(-add_bias(zg, bg, units, DA)))
        gate = narrow(tl.where((units < DA)[None, :], zg, 0.0), dtype)
    if hidden is not None:
        store_hidden(hidden, rows, real, units, u, gate, wg, PADDED)
    return u, gate


@triton.jit
def store_hidden(
    hidden: tl.tensor, rows: tl.tensor, real: tl.tensor, units: tl.tensor,
    u: tl.tensor, gate: tl.tensor, wg: tl.tensor, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A row holds the activation's units, then the gate's, each padded to a multiple of 16."""
    starts = hidden + rows * (PADDED if wg is None else 2 * PADDED)
    store_rows(starts, real, units, PADDED, u)
    if wg is not None:
        store_rows(starts + PADDED, real, units, PADDED, gate)


@triton.jit
def load_hidden(
    hidden: tl.tensor, rows: tl.tensor, real: tl.tensor, units: tl.tensor,
    wg: tl.tensor, PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    starts = hidden + rows * (PADDED if wg is None else 2 * PADDED)
    u = load_rows(starts, real, units, PADDED)
    return u, u if wg is None else load_rows(starts + PADDED, real, units, PADDED)


@triton.jit
def gated(
    x: tl.tensor, gate: tl.tensor, rows: tl.tensor, units: tl.tensor,
    wg: tl.tensor, seeds: tl.tensor, hidden_drop: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """dropout(x) dropout(gate) in float32. For the activation that is T; backward passes dT."""
    x = x.to(tl.float32)
    if hidden_drop is not None:
        x *= dropout_factors(seeds + 1, hidden_drop, rows, units)
    if wg is not None:
        x *= gate.to(tl.float32)
        if hidden_drop is not None:
            x *= dropout_factors(seeds + 2, hidden_drop, rows, units)
    return x


@triton.jit
def score_offsets(
    batch: tl.tensor, positions: tl.tensor, hops: tl.tensor, n: tl.tensor, R: tl.constexpr
) -> tl.tensor:
    """[tokens, hops] within [B, r, n]."""
    return positions[:, None] + ((batch * R + hops) * n)[None, :]


@triton.jit
def load_attention(
    scores: tl.tensor, maximum: tl.tensor, total: tl.tensor,
    sequence: tl.tensor, batch: tl.tensor, positions: tl.tensor, real: tl.tensor,
    hops: tl.tensor, n: tl.tensor, R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Aᵀ = exp(S − max) / ℓ, [tokens, hops], with zeros for padding."""
    inside = real[:, None] & (hops < R)[None, :]
    s = tl.load(scores + score_offsets(batch, positions, hops, n, R), inside, MINUS_INF)
    peak = tl.load(maximum + sequence * R + hops, hops < R, 0.0)
    divisor = tl.load(total + sequence * R + hops, hops < R, 1.0)
    return tl.where(inside, tl.exp(s - finite(peak)[None, :]) / nonzero(divisor)[None, :], 0.0)
