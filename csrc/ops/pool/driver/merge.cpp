#include "ops/pool/driver/merge.h"

#include <algorithm>
#include <cmath>

#include "platform/threads.h"

namespace sase::pool {
namespace {

constexpr Index kColumns = 256;
constexpr Index kMinParallelFloats = 1 << 15;

struct Split {
  const Chunk* chunks;
  Index count;
  std::vector<double> shares;  // [count, r]
};

void share_out(Split& split, Index r) {
  split.shares.resize(split.count * r);
  const Partial& out = split.chunks->partial;
  for (Index hop = 0; hop < r; ++hop) {
    float max = out.max[hop];
    for (Index c = 1; c < split.count; ++c) max = std::max(max, split.chunks[c].partial.max[hop]);
    double sum = 0;
    for (Index c = 0; c < split.count; ++c) {
      const Partial& part = split.chunks[c].partial;
      sum += split.shares[c * r + hop] = part.sum[hop] * std::exp(double{part.max[hop]} - max);
    }
    for (Index c = 0; c < split.count; ++c) split.shares[c * r + hop] /= sum == 0 ? 1 : sum;
    out.max[hop] = max;
    out.sum[hop] = static_cast<float>(sum);
  }
}

// One hop's row of M, or of G, which is weighted by column too.
template <bool Gram>
void merge_row(const Split& split, Index r, Index hop, Index width) {
  for (Index left = 0; left < width; left += kColumns) {
    const Index columns = std::min(kColumns, width - left);
    const auto row = [&](Index c) {
      const Partial& part = split.chunks[c].partial;
      return (Gram ? part.gram : part.m) + hop * width + left;
    };
    double sums[kColumns] = {};
    for (Index c = 0; c < split.count; ++c) {
      const double* shares = &split.shares[c * r];
      const float* from = row(c);
      for (Index j = 0; j < columns; ++j) {
        sums[j] += shares[hop] * (Gram ? shares[left + j] * from[j] : from[j]);
      }
    }
    std::copy(sums, sums + columns, row(0));
  }
}

}  // namespace

void merge_chunks(const Kernel& kernel, const Call& call, const std::vector<Chunk>& chunks,
                  Index threads) {
  std::vector<Split> splits;
  Index floats = 0;
  for (std::size_t first = 0, end; first < chunks.size(); first = end) {
    for (end = first + 1; end < chunks.size() && chunks[end].sequence == chunks[first].sequence;) {
      ++end;
    }
    if (end - first == 1) continue;
    splits.push_back({&chunks[first], static_cast<Index>(end - first), {}});
    share_out(splits.back(), call.r);
    floats += splits.back().count * call.r * call.dv;
  }
  if (splits.empty()) return;

  const Index parts = floats < kMinParallelFloats ? 1 : std::min(threads, call.r);
  parallel_for(parts, {threads, parts}, [&](Index part, Index) {
    for (const Split& split : splits) {
      for (Index hop = call.r * part / parts; hop < call.r * (part + 1) / parts; ++hop) {
        merge_row<false>(split, call.r, hop, call.dv);
        if (call.out.m.dtype != kFloat32) {
          kernel.convert(call.out.m + (split.chunks->sequence * call.r + hop) * call.dv,
                         {split.chunks->partial.m + hop * call.dv, kFloat32}, call.dv);
        }
        if (call.out.gram) merge_row<true>(split, call.r, hop, call.r);
      }
    }
  });
}

}  // namespace sase::pool
