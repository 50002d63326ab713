// The online softmax, on matrices of hops by a segment's tokens whose rows are kRowStride apart.
#pragma once

#include "ops/pool/kernel.h"
#include "simd/dtypes.h"
#include "simd/maths.h"

namespace sase::pool {
namespace {

// Adds `count` scores to one hop's running max and sum, and writes their exponentials under the
// new max. Returns the factor of the earlier tokens' attention.
SASE_INLINE float softmax_step(float* e, const float* s, Index count, float& max, float& sum) {
  Vec peaks = splat(max);
  for (Index j = 0; j < count; j += kLanes) {
    peaks = at_least(peaks, first_lanes(load(s + j), count - j, -kInfinity));
  }
  const float peak = max_lanes(peaks);

  Vec sums = {};
  for (Index j = 0; j < count; j += kLanes) {
    const Vec term = first_lanes(exp(load(s + j) - peak), count - j, 0.f);
    store(e + j, term);
    sums += term;
  }
  const float earlier = sum * exp(splat(max - peak))[0];
  max = peak;
  sum = earlier + sum_lanes(sums);
  return earlier / nonzero(sum);
}

// The same for kLanes hops, whose reductions then share their shuffles.
SASE_INLINE Vec softmax_steps(float* e, const float* s, Index count, float* max, float* sum) {
  const Vec old_max = load(max);
  Vec each[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    each[i] = splat(max[i]);
    for (Index j = 0; j < count; j += kLanes) {
      each[i] = at_least(each[i], first_lanes(load(s + i * kRowStride + j), count - j, -kInfinity));
    }
  }
  const Vec peaks = reduce_each(each, Larger{});
  store(max, peaks);

  for (int i = 0; i < kLanes; ++i) {
    Vec sums = {};
    for (Index j = 0, at = i * kRowStride; j < count; j += kLanes, at += kLanes) {
      const Vec term = first_lanes(exp(load(s + at) - max[i]), count - j, 0.f);
      store(e + at, term);
      sums += term;
    }
    each[i] = sums;
  }
  const Vec earlier = unfused(load(sum) * exp(old_max - peaks));
  const Vec sums = earlier + reduce_each(each, Plus{});
  store(sum, sums);
  return earlier / nonzero(sums);
}

// E = exp(S - max) for up to kLanes hops. Updates their max and sum, and writes their factors.
SASE_INLINE void exponentiate(float* e, const float* s, Index hops, Index count, float* max,
                              float* sum, float* rescale) {
  if (hops == kLanes) return store(rescale, softmax_steps(e, s, count, max, sum));
  for (Index i = 0; i < hops; ++i) {
    rescale[i] = softmax_step(e + i * kRowStride, s + i * kRowStride, count, max[i], sum[i]);
  }
}

// A = E / sum, in place.
SASE_INLINE void normalize(float* e, const float* sum, Index hops, Index count) {
  for (Index i = 0; i < hops; ++i, e += kRowStride) {
    const float divisor = nonzero(sum[i]);
    for (Index j = 0; j < count; j += kLanes) store(e + j, load(e + j) / divisor);
  }
}

// The same for up to kLanes hops, but rounded to `Type`, at the start of each row of `a`, which may
// be `e`. Returns the rounded rows' sums.
template <class Type>
SASE_INLINE Vec normalize_to_16_bits(float* a, const float* e, const float* sum, Index hops,
                                     Index count) {
  const Vec inverses = 1.f / nonzero(read_lanes<Float32>(sum, 1, hops));
  Vec each[kLanes] = {};
  for (Index j = 0; j < count; j += kLanes) {
    SASE_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i >= hops) break;
      const Shorts rounded = Type::narrow(load(e + i * kRowStride + j) * inverses[i]);
      store(reinterpret_cast<std::uint16_t*>(a + i * kRowStride) + j, rounded);
      each[i] += Type::widen(rounded);
    }
  }
  return reduce_each(each, Plus{});
}

}  // namespace
}  // namespace sase::pool
