// Whole calls: plan, lend memory, run the kernel on each task, and combine the results.
#pragma once

#include "runtime/dispatch.h"

namespace sase {

void forward(const Cpu& cpu, Call call, Index threads);
void backward(const Cpu& cpu, Call call, Index threads);

}  // namespace sase
