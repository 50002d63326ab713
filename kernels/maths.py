"""Arithmetic that the kernels share, and all that differs under Triton's interpreter."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MINUS_INF = tl.constexpr(float("-inf"))


@triton.jit
def _wrapping_add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Modulo 2³². Under TRITON_DEBUG=1, `+` and `*` assert that nothing overflows."""
    return tl.add(x, y, sanitize_overflow=False)


@triton.jit
def _wrapping_mul(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return tl.mul(x, FACTOR, sanitize_overflow=False)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        rounded = _wrapping_add(bits, 0x7FFF + (bits >> 16 & 1)) >> 16  # a NaN may wrap
        x = tl.where(x == x, rounded, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    return x.to(dtype)


@triton.jit
def _as_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest. A matrix instruction would drop the low bits, which biases every sum."""
    if INTERPRETED:
        bits = _wrapping_add(x.to(tl.uint32, bitcast=True), 0x1000) >> 13 << 13
        y = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:
        y = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return y


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a b, summed in float32. PRECISION is one of Triton's, or "scalar"."""
    if PRECISION == "scalar":
        # Triton would turn a sum over the middle axis into a TF32 dot.
        total += tl.sum(a.T[:, :, None] * b[:, None, :], 0)
    else:
        if INTERPRETED:  # it cannot multiply bfloat16
            a, b = a.to(tl.float32), b.to(tl.float32)
        if PRECISION == "tf32":
            # Added apart, so that each step waits for its product: see COMPUTED_STAGES.
            total = tl.fma(tl.dot(_as_tf32(a), _as_tf32(b), input_precision="tf32"), 1.0, total)
        else:
            total = tl.dot(a, b, total, input_precision="ieee" if INTERPRETED else PRECISION)
    return total


@triton.jit
def loop_bound(count: tl.tensor) -> tl.tensor:
    """For a `range`: only those loops prefetch, and the interpreter's cannot take a tensor."""
    return count.handle.data.item() if INTERPRETED else count


@triton.jit
def tanh(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As accurate as `dtype` needs."""
    if not INTERPRETED and dtype == tl.bfloat16:  # one instruction, good to 2^-11
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        q = x * x  # the series keeps relative accuracy near zero
        series = x + x * q * (-1 / 3 + q * (2 / 15 + q * (-17 / 315 + q * (62 / 2835))))
        y = tl.where(q < 1 / 16, series, 1 - 2 / (tl.exp(2 * x) + 1))
    return y


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """Φ, of which GELU is x Φ(x)."""
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def finite(maximum: tl.tensor) -> tl.tensor:
    """What to subtract from scores that may all be −inf."""
    return tl.where(maximum == MINUS_INF, 0.0, maximum)


@triton.jit
def nonzero(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 1.0, total)


@triton.jit
def rescale(maximum: tl.tensor, total: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Online softmax: a part's softmax sum, rescaled to a larger maximum."""
    return total * tl.exp(maximum - finite(peak))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = _wrapping_mul(x ^ x >> 16, 0x21F0AAAD)
    x = _wrapping_mul(x ^ x >> 15, 0x735A2D97)
    return x ^ x >> 15


@triton.jit
def dropout_factors(
    seed: tl.tensor, rate: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """0 or 1 / (1 − p), [rows, columns]: the same draw as _core/dropout.py."""
    keys = _mix(_mix(rows.to(tl.uint32)) ^ tl.load(seed).to(tl.uint32))
    steps = _wrapping_mul(columns.to(tl.uint32), 0x61C88647)
    draws = _mix(_wrapping_add(keys[:, None], steps[None, :])) >> 8
    return tl.where(draws.to(tl.int32) < rate, 0.0, 2.0**24 / tl.maximum(2**24 - rate, 1))
