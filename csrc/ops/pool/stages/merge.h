// Merging a sequence's chunks into its first, in token order and in float64. With w_c the share of
// chunk c in a hop's softmax sum: M = sum w_c M_c and G = sum (w_c w_c^T) G_c.
#pragma once

#include "ops/pool/kernel.h"
#include "simd/dtypes.h"

namespace sase::pool {
namespace {

// One hop's row of M, or of G, which is weighted by column too.
template <bool Gram>
void merge_row(const SplitSequence& split, Index r, Index hop, Index width) {
  constexpr Index kColumns = 256;
  for (Index left = 0; left < width; left += kColumns) {
    const Index columns = min(kColumns, width - left);
    const auto row = [&](Index c) {
      const Partial& part = split.chunks[c].partial;
      return (Gram ? part.gram : part.m) + hop * width + left;
    };
    double sums[kColumns];
    for (Index c = 0; c < split.count; ++c) {
      const double *shares = split.shares + c * r, share = shares[hop];
      const float* from = row(c);
      for (Index j = 0; j < columns; ++j) {
        sums[j] = (c ? sums[j] : 0.0) + share * (Gram ? shares[left + j] * from[j] : from[j]);
      }
    }
    float* to = row(0);
    for (Index j = 0; j < columns; ++j) to[j] = static_cast<float>(sums[j]);
  }
}

inline void merge(const Call& call, const SplitSequence& split, Range hops) {
  for (Index hop = hops.begin; hop < hops.end; ++hop) {
    merge_row<false>(split, call.r, hop, call.dv);
    if (call.out.gram) merge_row<true>(split, call.r, hop, call.r);
    if (call.out.m.dtype == kFloat32) continue;
    convert(call.out.m + (split.chunks->sequence * call.r + hop) * call.dv,
            {split.chunks->partial.m + hop * call.dv, kFloat32}, call.dv);
  }
}

}  // namespace
}  // namespace sase::pool
