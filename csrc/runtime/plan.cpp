#include "runtime/plan.h"

#include <algorithm>

namespace sase {
namespace {

constexpr Index kLongestPiece = 8192;      // bounds float32 drift; pieces merge in float64
constexpr Index kLeastWork = 1 << 18;      // multiply-adds that pay for waking a thread
constexpr Index kActivationWork = 24;      // what a tanh and its transpose cost, in multiply-adds
constexpr Index kCopiedFloats = 16 << 20;  // what all the tasks' copies may take
constexpr Index kBalanceFloats = 1 << 20;  // and what those cut only for balance may take
constexpr Index kLargeWeight = 1 << 15;  // a weight that takes longer to read than threads to meet

// The position just after `count` real tokens from `position` on.
Index skip(const Call& call, Index batch, Index position, Index count) {
  if (!call.in.mask) return position + count;
  for (const std::uint8_t* mask = call.in.mask + batch * call.n; count > 0; ++position) {
    count -= mask[position] != 0;
  }
  return position;
}

// Equal ranges of tokens.
Plan cut_into(const Call& call, const Padding& padding, Cut cut, Index threads, Index tasks) {
  Plan plan{cut, threads, {}, {}};
  const Index groups = ceil_div(padding.tokens, kGroup);
  tasks = std::min(tasks, groups);
  // Every piece ends at the end of a sequence, of a task or of kLongestPiece tokens.
  plan.pieces.reserve(call.sequences + tasks + padding.tokens / kLongestPiece);

  Index sequence = -1, left = 0, position = 0, token = 0;
  for (Index task = 1; task <= tasks; ++task) {
    const Index end = std::min(padding.tokens, groups * task / tasks * kGroup);
    plan.tasks.push_back({plan.pieces.data() + plan.pieces.size(), token, end - token});
    while (token < end) {
      while (left == 0) {
        left = padding.real[++sequence].count;
        position = padding.real[sequence].start;
      }
      const Index batch = call.spans[sequence].batch;
      const Index count = std::min({left, end - token, kLongestPiece});
      plan.pieces.push_back({sequence, batch, position, count, {}});
      token += count;
      left -= count;
      if (left > 0) position = skip(call, batch, position, count);
    }
  }
  return plan;
}

// Whether each thread would go through all of a large weight for fewer than this many tokens.
bool is_short(const Call& call, const Padding& padding, Index threads, Index tokens_each) {
  const bool large = projection_work(call) + hop_work(call) >= kLargeWeight;
  return threads > 1 && large && padding.tokens < threads * tokens_each;
}

}  // namespace

Index useful_threads(Index work, Index threads) {
  return std::clamp<Index>(work / kLeastWork, 1, threads);
}

Index projection_work(const Call& call) {
  return (call.in.w1 ? call.d : kActivationWork) * call.units;
}

Index hop_work(const Call& call) { return call.r * (call.da + call.dv); }

Plan plan_forward(const Call& call, const Padding& padding, Index threads) {
  const Index gram = call.out.gram ? call.r * call.r : 0, partial = call.r * call.dv + gram;
  const Index hops = hop_work(call) + gram;
  threads = useful_threads(padding.tokens * (projection_work(call) + hops), threads);

  // G needs every hop at once, so one thread would do all of the pooling.
  const bool hops_can_be_cut = !gram || 4 * hops < projection_work(call);
  if (hops_can_be_cut && (hops > kCachedFloats || is_short(call, padding, threads, kTile / 2))) {
    return cut_into(call, padding, Cut::kByOutputs, threads, 1);
  }

  // Several tasks per thread let a fast core take over from a slow or interrupted one.
  threads = std::min(threads, 2 + kCopiedFloats / partial);
  const Index most = std::min(padding.tokens / (4 * kTile), kBalanceFloats / partial) / threads;
  const Index each = threads == 1 ? 1 : std::clamp<Index>(most, 1, 16);
  return cut_into(call, padding, Cut::kByTokens, threads, threads * each);
}

Plan plan_backward(const Call& call, const Padding& padding, Index threads) {
  const Index hops =
      hop_work(call) + (call.arriving.dgram || call.arriving.dpenalty ? call.r * call.r : 0);
  threads = useful_threads(2 * padding.tokens * (projection_work(call) + hops), threads);
  const Index copied = (threads - 1) * (projection_work(call) + call.r * call.da);
  if (hops > kCachedFloats || copied > kCopiedFloats ||
      is_short(call, padding, threads, 2 * kTile)) {
    return cut_into(call, padding, Cut::kByOutputs, threads, 1);
  }
  return cut_into(call, padding, Cut::kByTokens, threads, threads);
}

}  // namespace sase
