// Whole calls: plan, allocate, run the kernel on each task, and combine the results.
#pragma once

#include "ops/pool/driver/plan.h"

namespace sase::pool {

// Each returns the partition that it ran in, which tests check.
Partition forward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads);
Partition backward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads);

}  // namespace sase::pool
