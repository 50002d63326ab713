// Vector exp, tanh and sigmoid. All pass NaN through.
#pragma once

#include "simd.h"

namespace sase {
namespace {

constexpr float kLog2E = 1.44269504f;

// 2^(x factor) = scale (1 + excess), for an exponent within +-126.
struct Power {
  Vec scale, excess;
};

SASE_INLINE Power power_of_two(Vec x, float factor) {
  // Adding 1.5 * 2^23 rounds to an integer, which the low bits then hold with the exponent bias.
  constexpr float kRound = 12582912.f + 127.f;
  const Vec rounded = x * factor + kRound;
  const Vec f = x * factor - (rounded - kRound);
  // A least-squares fit of (2^f - 1) / f on [-1/2, 1/2], with a relative error near 1e-8.
  Vec p = f * 0.000153952528f + 0.00133907002f;
  p = p * f + 0.00961826322f;
  p = p * f + 0.0555035752f;
  p = p * f + 0.240226496f;
  p = p * f + 0.693147188f;
  return {(Vec)((Bits)rounded << 23), p * f};
}

// For x <= 87. Exactly zero where the result would be denormal, since those are slow to multiply.
SASE_INLINE Vec exp(Vec x) {
  const Power p = power_of_two(x, kLog2E);
  return x < -87.f ? Vec{} : p.scale * p.excess + p.scale;
}

// e / (e + 2) with e = expm1(2 |x|), which keeps its relative accuracy near zero.
SASE_INLINE Vec tanh(Vec x) {
  const Bits sign = (Bits)x & 0x80000000u;
  const Power p = power_of_two(at_most((Vec)((Bits)x ^ sign), splat(10.f)), 2 * kLog2E);
  const Vec e = p.scale * p.excess + (p.scale - 1.f);
  return (Vec)((Bits)(e / (e + 2.f)) | sign);
}

SASE_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(at_most(-x, splat(87.f)))); }

SASE_INLINE Vec relu(Vec x) { return at_least(x, Vec{}); }

}  // namespace
}  // namespace sase
