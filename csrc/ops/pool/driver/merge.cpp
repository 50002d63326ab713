#include "ops/pool/driver/merge.h"

#include <algorithm>
#include <cmath>

#include "platform/threads.h"

namespace sase::pool {
namespace {

constexpr Index kMinParallelFloats = 1 << 15;

// Fills the shares, and the whole sequence's max and sum.
void merge_softmax(const SplitSequence& split, Index r) {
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

}  // namespace

void merge_chunks(const Kernel& kernel, const Call& call, const std::vector<Chunk>& chunks,
                  Index threads) {
  std::vector<SplitSequence> splits;
  std::vector<std::vector<double>> shares;
  Index floats = 0;
  for (std::size_t first = 0, end; first < chunks.size(); first = end) {
    for (end = first + 1; end < chunks.size() && chunks[end].sequence == chunks[first].sequence;) {
      ++end;
    }
    if (end - first == 1) continue;
    const auto count = static_cast<Index>(end - first);
    splits.push_back({&chunks[first], count, shares.emplace_back(count * call.r).data()});
    merge_softmax(splits.back(), call.r);
    floats += count * call.r * (call.dv + (call.out.gram ? call.r : 0));
  }
  if (splits.empty()) return;

  const Index parts = floats < kMinParallelFloats ? 1 : std::min(threads, call.r);
  parallel_for(parts, {threads, parts}, [&](Index part, Index) {
    for (const SplitSequence& split : splits)
      kernel.merge(call, split, range_of({part, parts}, call.r, 1));
  });
}

}  // namespace sase::pool
