// Whole calls: plan, lend memory, run the kernel on each task, and combine the results.
#pragma once

#include <vector>

#include "terms/kernel.h"

namespace sase {

// From the fields of Sizes and of Buffers, in order.
Call make_call(const std::vector<Index>& sizes, const std::vector<std::uintptr_t>& addresses);

void forward(const Kernel& kernel, const Call& call, Index threads);
void backward(const Kernel& kernel, const Call& call, Index threads);

}  // namespace sase
