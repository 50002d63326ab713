"""From tokens to T, and from saved scores to A, for forward and backward alike."""

import triton
import triton.language as tl

from .maths import (
    MINUS_INF,
    dot,
    dropout_factors,
    finite,
    loop_bound,
    nonzero,
    normal_cdf,
    round_to,
    tanh,
)
from .tokens import load_rows, store_rows


@triton.jit
def load_keys(
    tokens: tl.tensor, rows: tl.tensor, real: tl.tensor, columns: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scorer's copy of h. Masked tokens are not read."""
    x = load_rows(tokens, real, columns, D)
    if input_drop is not None:
        x = round_to(x.to(tl.float32) * dropout_factors(seeds, input_drop, rows, columns), x.dtype)
    return x


@triton.jit
def add_bias(z: tl.tensor, bias: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if bias is not None:
        z += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]
    return z


@triton.jit
def project(
    tokens: tl.tensor, rows: tl.tensor, real: tl.tensor, units: tl.tensor,
    w1: tl.tensor, b1: tl.tensor, wg: tl.tensor, bg: tl.tensor, gate: tl.tensor,
    seeds: tl.tensor, input_drop: tl.tensor,
    D: tl.constexpr, DA: tl.constexpr, PRECISION: tl.constexpr, DEPTH: tl.constexpr,
    COMPUTED_STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """h w1ᵀ + b1 and the gate's like, [tokens, units]. The split route brings both."""
    if w1 is None:
        z = load_rows(tokens, real, units, DA).to(tl.float32)
        zg = z if gate is None else load_rows(gate + rows * DA, real, units, DA).to(tl.float32)
    else:
        z = tl.zeros((rows.shape[0], units.shape[0]), tl.float32)
        zg = z
        # D, but the compiler cannot see that. It would unroll the loop whole, and spill registers.
        width = D * tl.num_programs(1)
        stages: tl.constexpr = None if input_drop is None else COMPUTED_STAGES
        for k in tl.range(0, loop_bound(width), DEPTH, num_stages=stages):
            columns = k + tl.arange(0, DEPTH)
            x = load_keys(tokens, rows, real, columns, seeds, input_drop, D)
            z = dot(x, load_rows(w1 + units * D, units < DA, columns, D).T, z, PRECISION)
            if wg is not None:
                zg = dot(x, load_rows(wg + units * D, units < DA, columns, D).T, zg, PRECISION)
        z, zg = add_bias(z, b1, units, DA), add_bias(zg, bg, units, DA)
    return z, zg


@triton.jit
def activate(
    z: tl.tensor, zg: tl.tensor, rows: tl.tensor, real: tl.tensor, units: tl.tensor,
    hidden: tl.tensor, seeds: tl.tensor, hidden_drop: tl.tensor, dtype: tl.constexpr,
    DA: tl.constexpr, DA_ROW: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """T, from tanh(z) and sigmoid(zg). Those two are rounded first, as backward will read them.

    For GELU, backward reads z itself.
    """
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0.0, z)
    elif ACTIVATION == "tanh":
        z = tanh(z, dtype)
    t = round_to(tl.where((units < DA)[None, :], z, 0.0), dtype)
    opened = t
    if GATED:
        opened = round_to(tl.where((units < DA)[None, :], 1 / (1 + tl.exp(-zg)), 0.0), dtype)
    if hidden is not None:
        store_hidden(hidden, rows, real, units, t, opened, GATED, DA_ROW)
    if ACTIVATION == "gelu":
        t = round_to(t.to(tl.float32) * normal_cdf(t.to(tl.float32)), dtype)
    if GATED or hidden_drop is not None:
        t = round_to(gated(t, opened, rows, units, seeds, hidden_drop, GATED), dtype)
    return t


@triton.jit
def store_hidden(
    hidden: tl.tensor, rows: tl.tensor, real: tl.tensor, units: tl.tensor,
    u: tl.tensor, opened: tl.tensor, GATED: tl.constexpr, DA_ROW: tl.constexpr,
) -> None:  # fmt: skip
    """A row holds the activation's units, then the gate's: see layout.py."""
    starts = hidden + rows * (2 * DA_ROW if GATED else DA_ROW)
    store_rows(starts, real, units, DA_ROW, u)
    if GATED:
        store_rows(starts + DA_ROW, real, units, DA_ROW, opened)


@triton.jit
def load_hidden(
    hidden: tl.tensor, rows: tl.tensor, real: tl.tensor, units: tl.tensor,
    GATED: tl.constexpr, DA_ROW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    starts = hidden + rows * (2 * DA_ROW if GATED else DA_ROW)
    u = load_rows(starts, real, units, DA_ROW)
    return u, load_rows(starts + DA_ROW, real, units, DA_ROW) if GATED else u


@triton.jit
def gated(
    x: tl.tensor, opened: tl.tensor, rows: tl.tensor, units: tl.tensor,
    seeds: tl.tensor, hidden_drop: tl.tensor, GATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """dropout(x) dropout(gate) in float32. For the activation that is T; backward passes dT."""
    x = x.to(tl.float32)
    if hidden_drop is not None:
        x *= dropout_factors(seeds + 1, hidden_drop, rows, units)
    if GATED:
        x *= opened.to(tl.float32)
        if hidden_drop is not None:
            x *= dropout_factors(seeds + 2, hidden_drop, rows, units)
    return x


@triton.jit
def finish_scores(
    s: tl.tensor, b2: tl.tensor, shift: tl.tensor, rows: tl.tensor, real: tl.tensor,
    hops: tl.tensor, R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sᵀ from T w2ᵀ, [tokens, hops], with −inf for padding."""
    s = add_bias(s, b2, hops, R)
    if shift is not None:
        added = tl.load(shift + rows, real, 0.0)
        s = round_to(s + added.to(tl.float32)[:, None], added.dtype).to(tl.float32)
    return tl.where(real[:, None], s, MINUS_INF)


@triton.jit
def by_hop(
    tensor: tl.tensor, batch: tl.tensor, positions: tl.tensor, hops: tl.tensor,
    n: tl.tensor, R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers [tokens, hops] into a tensor [B, r, n]."""
    return tensor + (positions[:, None] + ((batch * R + hops) * n)[None, :])


@triton.jit
def load_exponentials(
    scores: tl.tensor, maximum: tl.tensor, total: tl.tensor,
    sequence: tl.tensor, batch: tl.tensor, positions: tl.tensor, real: tl.tensor,
    hops: tl.tensor, n: tl.tensor, R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Eᵀ = exp(S − max) and Aᵀ = Eᵀ / ℓ, [tokens, hops], with zeros for padding."""
    inside = real[:, None] & (hops < R)[None, :]
    s = tl.load(by_hop(scores, batch, positions, hops, n, R), inside, MINUS_INF)
    peak = tl.load(maximum + sequence * R + hops, hops < R, 0.0)
    divisor = tl.load(total + sequence * R + hops, hops < R, 1.0)
    e = tl.where(s == MINUS_INF, 0.0, tl.exp(s - finite(peak)[None, :]))
    return e, tl.where(s == MINUS_INF, 0.0, e / nonzero(divisor)[None, :])
