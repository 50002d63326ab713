#include "ops/pool/driver/plan.h"

#include <algorithm>
#include <cstdlib>

namespace sase::pool {
namespace {

constexpr Index kMaxChunk = 8192;          // bounds float32 drift; chunks merge in float64
constexpr Index kMinWork = 1 << 18;        // multiply-adds that pay for waking a thread
constexpr Index kActivationWork = 24;      // what a tanh and its transpose cost, in multiply-adds
constexpr Index kCopiedFloats = 16 << 20;  // what all the threads' own memory may take
constexpr Index kBalanceFloats = 1 << 20;  // and what tasks cut only for balance may take

// The least work of a task that is cut only for balance: in multiply-adds, and relative to a merge.
constexpr Index kMinTaskWork = 1 << 25, kMinTaskToMergeRatio = 32;

// Sizes of weights in floats, from which a partition by outputs wins. They were measured between
// cores that share no cache, where it costs the most.
constexpr Index kLargeWeights = 1 << 15;  // take longer to read than threads take to meet
constexpr Index kHugeWeights = 1 << 19;   // are well beyond a core's cache

// Cutting by hops makes every thread fetch all the tokens. From the first count on, that costs
// about a sixth of the work. From the second it costs a sixteenth, which is less than a pass over M
// for every tile.
constexpr Index kManyHops = 256, kVeryManyHops = 3072;

// Forward's general estimate of that cost: each thread's multiply-adds for each number of h and T.
// It was fitted on two threads, and serves for float32 and bfloat16 alike.
constexpr Index kFetchWork = 192;

// What cutting a sequence in two costs for each number of its M, in multiply-adds.
constexpr Index kMergeWork = 128;  // between tasks: a second partial result, and the merge
constexpr Index kPassWork = 24;    // between tiles: another pass over M or dM

// And what a cut between tasks costs for each hop: a second softmax to merge, and a row of S that
// two cores write. That counts even if S is not stored, so that returning A leaves M's bits alone.
constexpr Index kHopMergeWork = 8192;

// The position just after `count` real tokens from `position` on.
Index skip(const Call& call, Index batch, Index position, Index count) {
  if (!call.in.mask) return position + count;
  for (const std::uint8_t* mask = call.in.mask + batch * call.n; count > 0; ++position) {
    count -= mask[position] != 0;
  }
  return position;
}

// The end of a sequence that is nearest to `token`, if that is within `reach`. Or else `token`.
Index nearest_end(Index token, Index begin, Index end, Index reach) {
  const Index nearest = token - begin <= end - token ? begin : end;
  return std::abs(nearest - token) <= reach ? nearest : token;
}

// By how many tokens a tile may end early, to end with a sequence.
Index tile_slack(const Call& call) {
  return std::min(kTile / 2, kPassWork * call.r * call.dv / projection_work(call));
}

// All tasks but the last end at multiples of this many tokens. A narrow last panel is slow, so long
// tasks end with whole ones where a free thread can take another task. Otherwise even sizes matter
// more, down to whole vectors, or to tokens if the cuts will move to ends of sequences. int16 needs
// whole groups.
Index task_granule(const Call& call, Index tokens, Index tasks, Index threads, Index reach) {
  if (tokens >= 4 * kTile * tasks) return tasks > threads ? kNrMultiple : kGroup;
  if (is_int16(call.arithmetic)) return kGroup;
  return reach >= kGroup && call.sequences >= tasks ? 1 : std::max(call.vector_width, kGroup / 2);
}

// Equal ranges of tokens. To keep a sequence whole, each may end up to `reach` tokens off, but by
// less than half a range.
ThreadPlan partition(const Call& call, const Padding& padding, Partition by, Index threads,
                     Index tasks, Index reach = 0) {
  ThreadPlan plan{by, threads, {}, {}};
  tasks = std::min(tasks, ceil_div(padding.tokens, kGroup));
  const Index granule = task_granule(call, padding.tokens, tasks, threads, reach);
  const Index granules = padding.tokens / granule;
  const Index shortest = std::max<Index>(granules / std::max<Index>(tasks, 1), 1) * granule;
  reach = std::min(reach, (shortest - 1) / 2);
  Index slack = by == Partition::kByTokens ? tile_slack(call) : 0;
  // int16 falls back for a vector of tokens at a time, which must be the same in every partition.
  if (is_int16(call.arithmetic)) reach = slack = 0;
  // Tiles must hold whole sequences. That is safe with int16 too, as no score is recomputed.
  if (call.sums_delta_in_tiles) reach = slack = kTile;
  // Every chunk ends at the end of a sequence, of a task or of kMaxChunk tokens.
  plan.chunks.reserve(call.sequences + tasks + padding.tokens / kMaxChunk);

  Index sequence = -1, left = 0, position = 0, token = 0, passed = 0;
  Range across = {0, 0};  // the tokens of the sequence in which an even share ends
  for (Index task = 1; task <= tasks; ++task) {
    // The first tasks take the spare granules, and the last takes the tokens that fill none.
    const Index done = granules / tasks * task + std::min(task, granules % tasks);
    const Index even = task < tasks ? done * granule : padding.tokens;
    while (across.end < even) across = {across.end, across.end + padding.real[passed++].count};
    const Index end = nearest_end(even, across.begin, across.end, reach);
    if (end <= token) continue;
    plan.tasks.push_back({plan.chunks.data() + plan.chunks.size(), token, end - token, slack});
    while (token < end) {
      while (left == 0) {
        left = padding.real[++sequence].count;
        position = padding.real[sequence].start;
      }
      const Index batch = call.spans[sequence].batch;
      const Index count = std::min({left, end - token, kMaxChunk});
      plan.chunks.push_back({sequence, batch, position, count, {}, false});
      token += count;
      left -= count;
      if (left > 0) position = skip(call, batch, position, count);
    }
  }
  return plan;
}

// With fewer tokens than this for each thread, a call is partitioned by outputs. In backward with
// large weights, that pays on two threads only while all the tokens fit in one tile.
struct MinTokens {
  Index large_weights, huge_weights;
};
constexpr MinTokens kForwardTokens = {32, 48}, kBackwardTokens = {kTile / 2 + 1, 128};

bool is_short(Index weights, const Padding& padding, Index threads, MinTokens least) {
  const Index tokens_each = weights >= kHugeWeights ? least.huge_weights : least.large_weights;
  return threads > 1 && weights >= kLargeWeights && padding.tokens < threads * tokens_each;
}

bool has_large_hops(const Call& call) {
  return hop_work(call) > kHugeWeights && call.r >= kManyHops;
}

bool is_mostly_gram(Index work, Index gram) { return gram > std::max(work - gram, kLargeWeights); }

// The work that a partition by tokens loses to uneven tasks and to merges, in tokens.
Index lost_by_tokens(const ThreadPlan& plan, const Padding& padding, Index per_cut) {
  Index longest = 0, merges = 0;
  for (const Task& task : plan.tasks) longest = std::max(longest, task.count);
  for (std::size_t i = 1; i < plan.chunks.size(); ++i) {
    merges += plan.chunks[i].sequence == plan.chunks[i - 1].sequence;
  }
  const Index tasks = std::max<Index>(plan.tasks.size(), plan.threads);
  return longest * tasks - padding.tokens + merges * per_cut;
}

// The same for a partition by outputs, not counting G.
Index lost_by_outputs(const Call& call, const Padding& padding) {
  return padding.tokens / (call.r < kVeryManyHops ? 6 : 16);
}

// The same in forward, where a token takes `work`, of which `gram` is for G.
Index lost_by_outputs_in_forward(const Call& call, const Padding& padding, Index threads,
                                 Index work, Index gram) {
  Index lost = padding.tokens * threads * kFetchWork * (call.da + call.dv) / work;
  // Three cases lose less. Threads share out huge weights, which by tokens each would read whole.
  // They share out a large G likewise. And on a single tile they meet only once.
  const bool one_tile_many_hops = call.r >= kManyHops && padding.tokens <= kTile;
  if (has_large_hops(call) || is_mostly_gram(work, gram) || one_tile_many_hops) {
    lost = std::min(lost, lost_by_outputs(call, padding));
  }
  // G takes twice as long, as threads write to each other's rows.
  return lost + padding.tokens * gram / work;
}

}  // namespace

Index useful_threads(Index work, Index threads) {
  return std::clamp<Index>(work / kMinWork, 1, threads);
}

Index projection_work(const Call& call) {
  return (call.in.w1 ? call.d : kActivationWork) * call.units;
}

Index hop_work(const Call& call) { return call.r * (call.da + call.dv); }

ThreadPlan plan_forward(const Call& call, const Padding& padding, Index threads) {
  const Index gram = call.out.gram ? call.r * call.r : 0, partial = call.r * call.dv + gram;
  const Index weights = projection_work(call) + hop_work(call), work = weights + gram;
  threads = useful_threads(padding.tokens * work, threads);
  const auto by_outputs = [&] {
    return partition(call, padding, Partition::kByOutputs, threads, 1);
  };

  const Index own = partial + 2 * call.r * kRowStride;  // with a tile's S and A
  // Only a sequence of several tiles reads its M again and again.
  const bool rereads_m = padding.tokens > 2 * kTile * call.sequences;
  if ((has_large_hops(call) && call.r >= kVeryManyHops && rereads_m) ||
      (threads - 1) * own > kCopiedFloats ||
      (!is_mostly_gram(work, gram) && is_short(weights, padding, threads, kForwardTokens))) {
    return by_outputs();
  }

  // Several tasks per thread let a fast core take over from a slow or interrupted one. But each
  // may cost a merge, and run on a core that has none of its tokens or outputs in cache.
  const Index rate = is_bfloat16(call.arithmetic) ? 2 : 1;     // bfloat16 multiplies twice as fast
  const Index per_merge = rate * kMergeWork * partial / work;  // in tokens
  const Index per_cut = per_merge + rate * kHopMergeWork * call.r / work;
  const Index shortest =
      std::max({4 * kTile, rate * kMinTaskWork / work, kMinTaskToMergeRatio * per_cut});
  const Index most = std::min(padding.tokens / shortest, kBalanceFloats / partial) / threads;
  const Index each = threads == 1 ? 1 : std::clamp<Index>(most, 1, 16);
  // A task that starts within a group wastes half of one, on average. The hops' cost is left out,
  // as it would move cuts far enough to make the tasks uneven.
  const Index reach = per_merge - kGroup / 2;
  ThreadPlan plan = partition(call, padding, Partition::kByTokens, threads, threads * each, reach);
  const Index lost = lost_by_outputs_in_forward(call, padding, threads, work, gram);
  if (threads == 1 || lost_by_tokens(plan, padding, per_cut) < lost) return plan;
  return by_outputs();
}

ThreadPlan plan_backward(const Call& call, const Padding& padding, Index threads) {
  const Index q = call.grad_out.dgram || call.grad_out.dpenalty ? call.r * call.r : 0;
  const Index weights = projection_work(call) + hop_work(call) + q;  // Q counts as a weight
  threads = useful_threads(2 * padding.tokens * weights, threads);
  // Weight gradients, and a tile's S, A and dA.
  const Index own = projection_work(call) + call.r * (call.da + 3 * kRowStride);
  if ((threads - 1) * own <= kCopiedFloats &&
      !is_short(weights, padding, threads, kBackwardTokens)) {
    ThreadPlan plan = partition(call, padding, Partition::kByTokens, threads, threads);
    // A few whole sequences may be shared unevenly.
    const bool is_uneven = call.sums_delta_in_tiles && weights >= kLargeWeights &&
                           lost_by_tokens(plan, padding, 0) > lost_by_outputs(call, padding);
    if (!is_uneven) return plan;
  }
  return partition(call, padding, Partition::kByOutputs, threads, 1);
}

}  // namespace sase::pool
