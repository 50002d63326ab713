#include "runtime/plan.h"

#include <algorithm>

namespace sase {
namespace {

constexpr Index kLongestPiece = 8192;       // bounds float32 drift; pieces merge in float64
constexpr Index kLeastWork = 1 << 18;       // multiply-adds that pay for waking a thread
constexpr Index kActivationWork = 24;       // what a tanh and its transpose cost, in multiply-adds
constexpr Index kPartialFloats = 16 << 20;  // what one partial result per thread may take
constexpr Index kBalanceFloats = 1 << 20;   // and what those cut only for balance may take

Index projection_work(const Call& call) {
  return (call.in.w1 ? call.d : kActivationWork) * call.units;
}
Index hop_work(const Call& call) { return call.r * (call.da + call.dv); }

Index useful_threads(const Call& call, const Padding& padding, Index threads) {
  const Index work = padding.tokens * (projection_work(call) + hop_work(call));
  return std::clamp<Index>(work / kLeastWork, 1, threads);
}

// The position just after `count` real tokens from `position` on.
Index skip(const Call& call, Index batch, Index position, Index count) {
  if (!call.in.mask) return position + count;
  for (const std::uint8_t* mask = call.in.mask + batch * call.n; count > 0; ++position) {
    count -= mask[position] != 0;
  }
  return position;
}

// Equal ranges of tokens, each taken by `hop_parts` tasks.
Plan cut(const Call& call, const Padding& padding, Index token_parts, Index hop_parts) {
  Plan plan;
  const Index groups = ceil_div(padding.tokens, kGroup);
  token_parts = std::min(token_parts, groups);
  // Every piece ends at the end of a sequence, of a part or of kLongestPiece tokens.
  plan.pieces.reserve(call.sequences + token_parts + padding.tokens / kLongestPiece);

  Index sequence = -1, left = 0, position = 0, token = 0;
  for (Index part = 1; part <= token_parts; ++part) {
    const Index end = std::min(padding.tokens, groups * part / token_parts * kGroup);
    for (Index i = 0; i < hop_parts; ++i) {
      const Index hop = call.r * i / hop_parts, hops = call.r * (i + 1) / hop_parts - hop;
      plan.tasks.push_back(
          {plan.pieces.data() + plan.pieces.size(), token, end - token, hop, hops});
    }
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

}  // namespace

Plan plan_forward(const Call& call, const Padding& padding, Index threads) {
  threads = useful_threads(call, padding, threads);
  const Index partial = call.r * (call.dv + (call.out.gram ? call.r : 0));

  // With thousands of hops a partial M is large, so threads share out hops and each repeats T.
  const Index most_hop_parts = call.out.gram ? 1 : hop_work(call) / (2 * projection_work(call));
  Index hop_parts = 1;
  for (Index parts = 2; parts <= std::min({threads, most_hop_parts, call.r}); ++parts) {
    if ((threads / hop_parts - 1) * partial <= kPartialFloats) break;
    if (threads % parts == 0) hop_parts = parts;
  }

  // Several tasks per thread let a fast core take over from a slow or interrupted one.
  const Index most = std::min(padding.tokens / (4 * kTile), kBalanceFloats / partial) / threads;
  const Index each = threads == 1 ? 1 : std::clamp<Index>(most, 1, 16);
  return cut(call, padding, threads / hop_parts * each, hop_parts);
}

Plan plan_backward(const Call& call, const Padding& padding, Index threads) {
  return cut(call, padding, useful_threads(call, padding, threads), 1);
}

}  // namespace sase
