// Cutting a pass into tasks.
#pragma once

#include <vector>

#include "ops/linear/kernel.h"

namespace sase::linear {

// The product [tokens, depth] by [depth, columns].
struct Product {
  Index tokens, depth, columns;
  bool sums_over_tokens;  // each further part of the tokens then needs a copy of the sums
};

// Their tokens, columns, block and part of dW. Tasks with the same tokens are neighbours.
std::vector<Task> plan_tasks(const Call& call, Product product, Index threads);

// Whether so many tokens repay packing the weight.
bool repays_packing(FastestArithmetic fastest, const Call& call, Index tokens);

}  // namespace sase::linear
