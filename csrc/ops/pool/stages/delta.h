// What backward needs to know of a whole sequence, after which its tiles are independent.
#pragma once

#include "ops/pool/stages/finish.h"

namespace sase::pool {
namespace {

SASE_INLINE float dot(const float* a, const float* b, Index count) {
  return sum_over(count, [&](Index j) {
    return read_lanes<Float32>(a + j, 1, count - j) * read_lanes<Float32>(b + j, 1, count - j);
  });
}

// rowsum(dM M) for one hop, with dM as the product dM h^T takes it: the two have to cancel.
inline float dm_dot_m(const Call& call, Index number) {
  const Index dv = call.dv;
  const TypedPointer dm = call.grad_out.dm + number * dv;
  const auto* m = static_cast<const float*>(call.out.m.data) + number * dv;
  const bool rounds = dm.dtype == kFloat32 && is_bfloat16(value_arithmetic(call));
  float sum = 0.f;
  with_dtype(dm.dtype, [&](auto type) {
    using Type = decltype(type);
    sum = sum_over(dv, [&](Index j) {
      Vec x = read_lanes<Type>(static_cast<typename Type::Element*>(dm.data) + j, 1, dv - j);
      if (rounds) x = BFloat16::round(x);
      return x * read_lanes<Float32>(m + j, 1, dv - j);
    });
  });
  return sum;
}

// rowsum(dA A). dA counts for nothing where A is 0, as with the infinite slope of A log A on
// padding.
inline float da_dot_a(TypedPointer dattention, const Hop& at) {
  float sum = 0.f;
  with_dtype(dattention.dtype, [&](auto type) {
    using Type = decltype(type);
    const auto* row = static_cast<typename Type::Element*>(dattention.data) + at.first;
    sum = sum_over(at.count, [&](Index j) {
      const Vec a = at.attention(j);
      return a == 0.f ? Vec{} : a * read_lanes<Type>(row + j, 1, at.count - j);
    });
  });
  return sum;
}

// One row of Q = dG + dG^T + 4 dP (G - I).
inline void write_q(const Call& call, const Hop& at, Index number) {
  const Index r = call.r;
  float* q = call.q + number * r;
  const float* dp = call.grad_out.dpenalty;
  for (Index j = 0; j < r; j += kLanes) {
    const Vec centred = centred_gram(call.out.gram + number * r, at.hop, j, r);
    write_lanes<Float32>(q + j, dp ? 4.f * dp[at.sequence] * centred : Vec{}, r - j);
  }
  if (call.grad_out.dgram) {
    const float* dg = call.grad_out.dgram + at.sequence * r * r;
    for (Index j = 0; j < r; ++j) q[j] += dg[at.hop * r + j] + dg[j * r + at.hop];
  }
  // As the product Q A takes it, since that and rowsum(G Q) have to cancel.
  for (Index j = 0; is_bfloat16(call.hop_arithmetic) && j < r; j += kLanes) {
    write_lanes<Float32>(q + j, BFloat16::round(read_lanes<Float32>(q + j, 1, r - j)), r - j);
  }
}

// delta = rowsum(dM M) + rowsum(G Q) + rowsum(dA A) - sum dsum
inline void start_backward(const Call& call, Range hops) {
  const GradOutputs& grad_out = call.grad_out;
  for (Index number = hops.begin; number < hops.end; ++number) {
    const Hop at(call, number);
    float delta = reads_m(call) ? dm_dot_m(call, number) : 0.f;
    if (call.q) {
      write_q(call, at, number);
      delta += dot(call.out.gram + number * call.r, call.q + number * call.r, call.r);
    }
    if (grad_out.dattention) delta += da_dot_a(grad_out.dattention, at);
    if (grad_out.dsum) delta -= call.out.sum[number] * grad_out.dsum[number];
    call.delta[number] = delta;
  }
}

}  // namespace
}  // namespace sase::pool
