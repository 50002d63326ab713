#include "runtime/plan.h"

#include <algorithm>
#include <stdexcept>

namespace sase {
namespace {

constexpr Index kLongestPiece = 8192;       // bounds float32 drift; pieces merge in float64
constexpr Index kLeastWork = 1 << 18;       // multiply-adds that pay for waking a thread
constexpr Index kPartialFloats = 16 << 20;  // what one partial result per thread may take
constexpr Index kBalanceFloats = 1 << 20;   // and what those cut only for balance may take

Index projection_work(const Call& call) { return call.d * call.units; }
Index hop_work(const Call& call) { return call.r * (call.da + call.dv); }

Plan count_tokens(const Call& call) {
  Plan plan;
  plan.counts.assign(call.sequences, call.n);
  for (Index b = 0; b < call.sequences; ++b) {
    if (const Index* offsets = call.at.offsets) {
      if (offsets[b] < 0 || offsets[b] > offsets[b + 1] || offsets[b + 1] > call.n) {
        throw std::invalid_argument("cu_seqlens must rise from 0 to the number of tokens");
      }
      plan.counts[b] = offsets[b + 1] - offsets[b];
    } else if (call.at.mask) {
      const std::uint8_t* mask = call.at.mask + b * call.n;
      plan.counts[b] -= std::count(mask, mask + call.n, 0);
    }
    plan.tokens += plan.counts[b];
  }
  return plan;
}

Index useful_threads(const Call& call, const Plan& plan, Index threads) {
  const Index work = plan.tokens * (projection_work(call) + hop_work(call));
  return std::clamp<Index>(work / kLeastWork, 1, threads);
}

// The position just after `count` real tokens from `position` on.
Index skip(const Call& call, Index batch, Index position, Index count) {
  if (!call.at.mask) return position + count;
  for (const std::uint8_t* mask = call.at.mask + batch * call.n; count > 0; ++position) {
    count -= mask[position] != 0;
  }
  return position;
}

// Equal ranges of tokens, each taken by `hop_parts` tasks.
void cut(const Call& call, Plan& plan, Index token_parts, Index hop_parts) {
  const Index groups = (plan.tokens + kGroup - 1) / kGroup;
  token_parts = std::min(token_parts, groups);
  // Every piece ends at the end of a sequence, of a part or of kLongestPiece tokens.
  plan.pieces.reserve(call.sequences + token_parts + plan.tokens / kLongestPiece);

  Index sequence = -1, left = 0, position = 0, token = 0;
  for (Index part = 1; part <= token_parts; ++part) {
    const Index end = std::min(plan.tokens, groups * part / token_parts * kGroup);
    for (Index i = 0; i < hop_parts; ++i) {
      const Index hop = call.r * i / hop_parts, hops = call.r * (i + 1) / hop_parts - hop;
      plan.tasks.push_back(
          {plan.pieces.data() + plan.pieces.size(), token, end - token, hop, hops});
    }
    while (token < end) {
      while (left == 0) {
        left = plan.counts[++sequence];
        position = call.at.offsets ? call.at.offsets[sequence] : 0;
      }
      const Index batch = call.at.offsets ? 0 : sequence;
      const Index count = std::min({left, end - token, kLongestPiece});
      plan.pieces.push_back({sequence, batch, position, count, {}});
      token += count;
      left -= count;
      if (left > 0) position = skip(call, batch, position, count);
    }
  }
}

}  // namespace

Plan plan_forward(const Call& call, Index threads) {
  Plan plan = count_tokens(call);
  threads = useful_threads(call, plan, threads);
  const Index partial = call.r * (call.dv + (call.at.gram ? call.r : 0));

  // With thousands of hops a partial M is large, so threads share out hops and each repeats T.
  const Index most_hop_parts = call.at.gram ? 1 : hop_work(call) / (2 * projection_work(call));
  Index hop_parts = 1;
  for (Index parts = 2; parts <= std::min({threads, most_hop_parts, call.r}); ++parts) {
    if ((threads / hop_parts - 1) * partial <= kPartialFloats) break;
    if (threads % parts == 0) hop_parts = parts;
  }

  // Several tasks per thread let a fast core take over from a slow or interrupted one.
  const Index most = std::min(plan.tokens / (4 * kTile), kBalanceFloats / partial) / threads;
  const Index each = threads == 1 ? 1 : std::clamp<Index>(most, 1, 16);
  cut(call, plan, threads / hop_parts * each, hop_parts);
  return plan;
}

Plan plan_backward(const Call& call, Index threads) {
  Plan plan = count_tokens(call);
  cut(call, plan, useful_threads(call, plan, threads), 1);
  return plan;
}

}  // namespace sase
