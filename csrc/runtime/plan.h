// Sharing the real tokens out among tasks. A plan depends on sizes, padding and thread count
// alone, which is what makes results repeatable.
#pragma once

#include <vector>

#include "runtime/padding.h"

namespace sase {

struct Plan {
  std::vector<Piece> pieces;  // in token order; an empty sequence has none
  std::vector<Task> tasks;    // these point into pieces
};

Plan plan_forward(const Call& call, const Padding& padding, Index threads);

// At most one task per thread, since each has its own copy of the weight gradients.
Plan plan_backward(const Call& call, const Padding& padding, Index threads);

}  // namespace sase
