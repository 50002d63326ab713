// What backward needs to know of a whole sequence, after which its tiles are independent.
#pragma once

#include "ops/pool/stages/finish.h"

namespace sase::pool {
namespace {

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

// Writes one row of Q = dG + dG^T + 4 dP (G - I), in the dtype that the product Q A takes. Returns
// rowsum(G Q) with Q so rounded, since the two have to cancel.
inline float write_q(const Call& call, const Hop& at, Index number) {
  const Index r = call.r;
  const float *gram = call.out.gram + number * r, *dp = call.grad_out.dpenalty;
  const float* dg = call.grad_out.dgram ? call.grad_out.dgram + at.sequence * r * r : nullptr;
  const float factor = dp ? 4.f * dp[at.sequence] : 0.f;
  float sum = 0.f;
  with_result_dtype(call.q.dtype, call.hop_arithmetic, [&](auto type) {
    using Type = decltype(type);
    auto* row = static_cast<typename Type::Element*>(call.q.data) + number * r;
    sum = sum_over(r, [&](Index j) SASE_INLINED {
      Vec q = dp ? factor * centred_gram(gram, at.hop, j, r) : Vec{};
      if (dg) {
        q += read_lanes<Float32>(dg + at.hop * r + j, 1, r - j) +
             read_lanes<Float32>(dg + j * r + at.hop, r, r - j);
      }
      write_lanes<Type>(row + j, q, r - j);
      return Type::widen(Type::narrow(q)) * read_lanes<Float32>(gram + j, 1, r - j);
    });
  });
  return sum;
}

// Q, and if it is summed ahead, delta = rowsum(dM M) + rowsum(G Q) + rowsum(dA A) - sum dsum
inline void start_backward(const Call& call, Range hops) {
  const GradOutputs& grad_out = call.grad_out;
  for (Index number = hops.begin; number < hops.end; ++number) {
    const Hop at(call, number);
    float delta = call.q ? write_q(call, at, number) : 0.f;
    if (!call.delta) continue;
    if (reads_m(call)) delta += dm_dot_m(call, number);
    if (grad_out.dattention) delta += da_dot_a(grad_out.dattention, at);
    if (grad_out.dsum) delta -= call.out.sum[number] * grad_out.dsum[number];
    call.delta[number] = delta;
  }
}

}  // namespace
}  // namespace sase::pool
