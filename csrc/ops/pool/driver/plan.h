// Sharing a call out among threads. A plan depends on sizes, padding, arithmetic, vector width and
// thread count alone, which is what makes results repeatable.
#pragma once

#include <vector>

#include "ops/pool/driver/padding.h"

namespace sase::pool {

// Consecutive real tokens, numbered through the whole batch.
struct Task {
  const Chunk* chunks;
  Index first, count;
  Index tile_slack;  // a tile may be short by this many tokens, to end with a sequence
};

enum class Partition {
  // Each thread takes its own tokens through every stage, and never waits for another. The price
  // is a partial M, or a copy of the weight gradients, for each task.
  kByTokens,
  // All threads take a few tiles through one stage at a time, each with its own units, hops or
  // columns. Nothing is copied, and a thread reads only its share of a weight.
  kByOutputs,
};

struct ThreadPlan {
  Partition partition;
  Index threads;              // as many as the work repays
  std::vector<Chunk> chunks;  // in token order; an empty sequence has none
  std::vector<Task> tasks;    // these point into chunks; a partition by outputs has one
};

// How many threads, at most `threads`, this many multiply-adds repay.
Index useful_threads(Index work, Index threads);

// Multiply-adds for each token.
Index projection_work(const Call& call);
Index hop_work(const Call& call);

ThreadPlan plan_forward(const Call& call, const Padding& padding, Index threads);
ThreadPlan plan_backward(const Call& call, const Padding& padding, Index threads);

}  // namespace sase::pool
