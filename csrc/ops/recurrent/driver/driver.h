// One layer's two passes, on any number of threads. `call` has its settings and tensors.
#pragma once

#include "ops/recurrent/kernel.h"

namespace sase::recurrent {

void forward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads);
void backward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads);

}  // namespace sase::recurrent
