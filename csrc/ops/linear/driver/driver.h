// The layer's two passes, on any number of threads. `call` has its settings and tensors.
#pragma once

#include "ops/linear/kernel.h"

namespace sase::linear {

void run_forward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads);
void run_backward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads);

}  // namespace sase::linear
