// Whole calls: plan, lend memory, run the kernel on each task, and combine the results.
#pragma once

#include "terms/kernel.h"

namespace sase {

void forward(const Kernel& kernel, Call call, Index threads);
void backward(const Kernel& kernel, Call call, Index threads);

}  // namespace sase
