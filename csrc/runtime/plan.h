// Sharing the real tokens out among tasks. A plan depends on sizes, padding and thread count
// alone, which is what makes results repeatable.
#pragma once

#include <vector>

#include "terms/kernel.h"

namespace sase {

struct Plan {
  std::vector<Index> counts;  // [B]: each sequence's real tokens
  Index tokens = 0;           // their sum
  std::vector<Piece> pieces;  // in token order; an empty sequence has none
  std::vector<Task> tasks;    // these point into pieces
};

Plan plan_forward(const Call& call, Index threads);

// At most one task per thread, since each has its own copy of the weight gradients.
Plan plan_backward(const Call& call, Index threads);

}  // namespace sase
