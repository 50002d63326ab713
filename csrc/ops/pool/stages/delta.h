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

// One row of Q = dG + dG^T + 4 dP (G - I).
inline void write_q(const Call& call, const Hop& at, Index number) {
  const Index r = call.r;
  float* q = call.q + number * r;
  const float* dp = call.grad_out.dpenalty;
  for (Index j = 0; j < r; j += kLanes) {
    const Vec centred = centred_gram(call.out.gram + number * r, at.hop, j, r);
    write_lanes<Float32>(q + j, dp ? 4.f * dp[at.sequence] * centred : Vec{}, r - j);
  }
  if (!call.grad_out.dgram) return;
  const float* dg = call.grad_out.dgram + at.sequence * r * r;
  for (Index j = 0; j < r; ++j) q[j] += dg[at.hop * r + j] + dg[j * r + at.hop];
}

// delta = rowsum(dM M) + rowsum(G Q) + rowsum(dA A) - sum dsum
inline void start_backward(const Call& call, Range hops) {
  const GradOutputs& grad_out = call.grad_out;
  for (Index number = hops.begin; number < hops.end; ++number) {
    const Hop at(call, number);
    const Index row = number * call.dv;
    float delta = call.detached ? 0.f : dot(grad_out.dm + row, call.out.m + row, call.dv);
    if (call.q) {
      write_q(call, at, number);
      delta += dot(call.out.gram + number * call.r, call.q + number * call.r, call.r);
    }
    if (grad_out.dattention) {
      // What arrives where A is 0 is dropped, such as the infinite slope of A log A on padding.
      delta += sum_over(at.count, [&](Index j) {
        const Vec a = at.attention(j);
        const Vec da = read_lanes<Float32>(grad_out.dattention + at.first + j, 1, at.count - j);
        return a == 0.f ? Vec{} : a * da;
      });
    }
    if (grad_out.dsum) delta -= call.out.sum[number] * grad_out.dsum[number];
    call.delta[number] = delta;
  }
}

}  // namespace
}  // namespace sase::pool
