// Vector exp and the activations. All pass NaN through.
#pragma once

#include "simd/vectors.h"

namespace sase {
namespace {

constexpr float kLog2E = 1.44269504f;

// A softmax sum to divide by: it is zero while every score has been -inf.
SASE_INLINE float nonzero(float sum) { return sum == 0.f ? 1.f : sum; }
SASE_INLINE Vec nonzero(Vec sums) { return sums == 0.f ? splat(1.f) : sums; }

// The functions below are long chains of dependent steps. Taking N vectors through each step
// together lets a core overlap them, where one after another they would not fit its scheduler.

// 2^(x factor) = scale (1 + excess), for an exponent within +-126. The excess replaces x.
template <int N>
SASE_INLINE void power_of_two(Vec (&x)[N], Vec (&scale)[N], float factor) {
  // Adding 1.5 * 2^23 rounds to an integer, which the low bits then hold with the exponent bias.
  constexpr float kRound = 12582912.f + 127.f;
  // A least-squares fit of (2^f - 1) / f on [-1/2, 1/2], with a relative error near 1e-8.
  constexpr float kSeries[] = {0.000153952528f, 0.00133907002f, 0.00961826322f,
                               0.0555035752f,   0.240226496f,   0.693147188f};
  Vec p[N];
  SASE_EACH(i) scale[i] = x[i] * factor + kRound;
  SASE_EACH(i) x[i] = x[i] * factor - (scale[i] - kRound);
  SASE_EACH(i) p[i] = splat(kSeries[0]);
  SASE_UNROLL
  for (int k = 1; k < 6; ++k) SASE_EACH(i) p[i] = p[i] * x[i] + kSeries[k];
  SASE_EACH(i) x[i] *= p[i], scale[i] = (Vec)((Bits)scale[i] << 23);
}

// For x <= 87. Exactly zero where the result would be denormal, since those are slow to multiply.
template <int N>
SASE_INLINE void exp(Vec (&x)[N]) {
  Vec excess[N], scale[N];
  SASE_EACH(i) excess[i] = x[i];
  power_of_two(excess, scale, kLog2E);
  SASE_EACH(i) x[i] = x[i] < -87.f ? Vec{} : scale[i] * excess[i] + scale[i];
}

SASE_INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  return exp(one), one[0];
}

// e / (e + 2) with e = expm1(2 x), which keeps its relative accuracy near zero.
template <int N>
SASE_INLINE void tanh(Vec (&x)[N]) {
  Vec scale[N];
  SASE_EACH(i) x[i] = at_least(at_most(x[i], splat(10.f)), splat(-10.f));
  power_of_two(x, scale, 2 * kLog2E);
  SASE_EACH(i) x[i] = scale[i] * x[i] + (scale[i] - 1.f);
  SASE_EACH(i) x[i] /= x[i] + 2.f;
}

// In half the operations, for a result that will be rounded to bfloat16: a minimax fit of
// x P(x²) / Q(x²), good to 7.1e-5 of the result. P's last term is tuned to give exactly 1 from 5.25
// on, with FMA or without, so that a saturated unit has no gradient.
template <int N>
SASE_INLINE void tanh_for_bfloat16(Vec (&x)[N]) {
  SASE_EACH(i) {
    const Vec z = at_least(at_most(x[i], splat(5.25f)), splat(-5.25f)), square = unfused(z * z);
    const Vec p = (0.051317368f * square + 8.087233f) * square + 79.62954f;
    x[i] = z * p / ((square + 34.59953f) * square + 79.63514f);
  }
}

template <int N>
SASE_INLINE void sigmoid(Vec (&x)[N]) {
  Vec scale[N];
  SASE_EACH(i) x[i] = at_least(at_most(x[i], splat(87.f)), splat(-87.f));
  power_of_two(x, scale, -kLog2E);
  SASE_EACH(i) x[i] = 1.f / (scale[i] * x[i] + scale[i] + 1.f);
}

// The same two, rounded once near saturation, as one less a small quotient. They take a few more
// operations, which a recurrence repays: it multiplies by a nearly open gate at every step.
template <int N>
SASE_INLINE void precise_tanh(Vec (&x)[N]) {
  Vec excess[N], scale[N];
  SASE_EACH(i) excess[i] = at_most((Vec)((Bits)x[i] & 0x7fffffffu), splat(10.f));
  power_of_two(excess, scale, -2 * kLog2E);
  SASE_EACH(i) {
    const Vec e = scale[i] * excess[i] + scale[i], rest = (1.f - scale[i]) - scale[i] * excess[i];
    const Ints large = e < 0.33f;
    const Vec magnitude = (large ? splat(1.f) : Vec{}) + (large ? -2.f * e : rest) / (e + 1.f);
    x[i] = (Vec)((Bits)magnitude | ((Bits)x[i] & 0x80000000u));
  }
}

template <int N>
SASE_INLINE void precise_sigmoid(Vec (&x)[N]) {
  Vec excess[N], scale[N];
  SASE_EACH(i) excess[i] = at_most((Vec)((Bits)x[i] & 0x7fffffffu), splat(87.f));
  power_of_two(excess, scale, -kLog2E);
  SASE_EACH(i) {
    const Vec e = scale[i] * excess[i] + scale[i], small = e / (e + 1.f);
    x[i] = (Ints)x[i] < 0 ? small : 1.f - small;
  }
}

template <int N>
SASE_INLINE void relu(Vec (&x)[N]) {
  SASE_EACH(i) x[i] = at_least(x[i], Vec{});
}

// x Φ(x), and its derivative Φ(x) + x φ(x), where φ is the normal density and Φ its integral.
template <int N>
SASE_INLINE void gelu(Vec (&x)[N], Vec (&slope)[N]) {
  // Φ(-a) = exp(-a² / 2) t P(t), for t = 1 / (1 + a / 4): a least-squares fit, good to 4e-7.
  constexpr float kSeries[] = {0.0276035015f, -0.162251338f, 0.316289634f,
                               -0.229661793f, 0.218864009f,  0.0253499541f,
                               0.105771013f,  0.0982190296f, 0.0998159498f};
  Vec t[N], p[N], e[N];
  SASE_EACH(i) t[i] = 1.f / (1.f + 0.25f * magnitude(x[i])), p[i] = splat(kSeries[0]);
  SASE_UNROLL
  for (int k = 1; k < 9; ++k) SASE_EACH(i) p[i] = p[i] * t[i] + kSeries[k];
  SASE_EACH(i) e[i] = -0.5f * x[i] * x[i];
  exp(e);
  SASE_EACH(i) {
    const Vec tail = unfused(e[i] * t[i] * p[i]);
    const Vec below = x[i] < 0.f ? tail : 1.f - tail;
    slope[i] = below + x[i] * e[i] * 0.398942280f;
    x[i] *= below;
  }
}

// x Φ(x) alone, with no division, for a result that will be rounded to 16 bits.
template <int N>
SASE_INLINE void gelu_for_16_bits(Vec (&x)[N]) {
  // log Φ(-a): a minimax fit, good to 4e-6 up to a = 6. From there on it falls too fast.
  constexpr float kSeries[] = {-1.24330852e-06f, 4.20915003e-05f, -0.000639900269f, 0.00587569703f,
                               -0.0373543532f,   -0.317836796f,   -0.797961f,       -0.693147181f};
  Vec tail[N];
  SASE_EACH(i) tail[i] = splat(kSeries[0]);
  SASE_UNROLL
  for (int k = 1; k < 8; ++k) SASE_EACH(i) tail[i] = tail[i] * magnitude(x[i]) + kSeries[k];
  exp(tail);
  SASE_EACH(i) x[i] *= x[i] < 0.f ? tail[i] : 1.f - tail[i];
}

}  // namespace
}  // namespace sase
