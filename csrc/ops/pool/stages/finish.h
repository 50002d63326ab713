// A and P, once the merge has settled each hop's max and sum, and G.
#pragma once

#include "gemm/gemm.h"
#include "ops/pool/kernel.h"
#include "simd/maths.h"

namespace sase::pool {
namespace {

// One hop of one sequence, and where its scores lie in [batch, r, n].
struct Hop {
  Index sequence, hop, first, count;
  const float* scores;
  float max, sum;

  Hop(const Call& call, Index number)
      : sequence(number / call.r),
        hop(number % call.r),
        scores(call.out.scores),
        max(call.out.max[number]),
        sum(nonzero(call.out.sum[number])) {
    const Span& span = call.spans[sequence];
    first = (span.batch * call.r + hop) * call.n + span.begin;
    count = span.end - span.begin;
  }

  // A = exp(S - max) / sum, for the tokens from j on. Padding gets 0 even beside a NaN.
  SASE_INLINE Vec attention(Index j) const {
    const Vec s = read_lanes<Float32>(scores + first + j, 1, count - j);
    return first_lanes(s == -kInfinity ? Vec{} : exp(s - max) / sum, count - j, 0.f);
  }
};

// The sum of term(j) over vectors that cover [0, count). Its error does not grow with count.
template <class Term>
SASE_INLINE float sum_over(Index count, Term term) {
  constexpr Index kRun = 64 * kLanes;
  double total = 0;
  for (Index start = 0; start < count; start += kRun) {
    Vec sum = {};
    for (Index j = start; j < min(start + kRun, count); j += kLanes) sum += term(j);
    total += sum_lanes(sum);
  }
  return static_cast<float>(total);
}

// Row `hop` of G - I, from column j on.
SASE_INLINE Vec centred_gram(const float* row, Index hop, Index j, Index r) {
  const Vec g = read_lanes<Float32>(row + j, 1, r - j);
  return lane_numbers() == static_cast<std::int32_t>(hop - j) ? g - 1.f : g;
}

inline void finish(const Call& call, Range hops, float* terms) {
  for (Index number = hops.begin; number < hops.end; ++number) {
    const Hop at(call, number);

    // A = softmax(S). It may take the place of S.
    if (call.out.attention) {
      with_result_dtype(call.dtype, call.arithmetic, [&](auto type) {
        using Type = decltype(type);
        auto* a = static_cast<typename Type::Element*>(call.out.attention) + at.first;
        for (Index j = 0; j < at.count; j += kLanes) {
          write_lanes<Type>(a + j, at.attention(j), at.count - j);
        }
      });
    }

    // P = |G - I|^2
    if (call.out.penalty) {
      terms[number] = sum_over(call.r, [&](Index j) {
        const Vec centred = centred_gram(call.out.gram + number * call.r, at.hop, j, call.r);
        return centred * centred;
      });
    }
  }
}

}  // namespace
}  // namespace sase::pool
