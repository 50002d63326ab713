// Taking every tile through a pass's stages, on the threads and in the partition that a plan gives.
#pragma once

#include <initializer_list>

#include "ops/pool/driver/plan.h"
#include "platform/memory.h"

namespace sase::pool {

constexpr Index kCopyWork = 16;  // what moving a float costs, in multiply-adds
constexpr Index kHopGranule = 8;

// A stage, and how it may be shared out.
struct StagePlan {
  Stage stage;    // null if this call has no need of it
  Index extent;   // of the axis along which it is cut
  Index granule;  // cuts fall on multiples of this
  Index widest;   // the most that one share should take of that axis
  Index work;     // multiply-adds for each token
  bool sums;      // over tiles, which one thread must then take in order
};

struct Pass {
  std::initializer_list<StagePlan> steps;  // the first reads the tokens
  bool backward;
  const BackwardWeights* weights;
  const WeightGradients* sums;  // one for each task
};

// As many hops as keep their rows of M and of w2 in cache while tiles go by. With fewer, such as
// fit in L2, wide tokens are read too often.
Index cached_hops(const Call& call);

// `threads` is torch's thread count, of which the plan may use fewer.
void run_pass(const Call& call, const ThreadPlan& plan, const Pass& pass, Workspace& workspace,
              Index threads);

}  // namespace sase::pool
