// Whole calls: plan, allocate, run the kernel on each task, and combine the results.
#pragma once

#include "ops/pool/kernel.h"

namespace sase::pool {

void forward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads);
void backward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads);

}  // namespace sase::pool
