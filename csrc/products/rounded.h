// The layout of an operand that is rounded to 16-bit integers. round.h fills it.
//
// A line is a row of A or a column of B. Each block of a line's depth has a step of its own, and
// its numbers are whole multiples of that step. Two neighbours in depth take the place of one
// float.
#pragma once

#include "products/matrix.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

constexpr float kRefused = kInfinity;  // in place of a step: the block is multiplied in float32

// Terms of a block that are left out of a vector of B's columns, and are added in float32.
struct Spikes {
  static constexpr int kMost = 2 * kLanes - 1;
  std::uint16_t count, terms[kMost];
};
static_assert(sizeof(Spikes) == sizeof(Vec));

inline Index block_depth(Index depth) {
  return round_up(ceil_div(depth, ceil_div(depth, kRoundedDepth)), kGroup);
}

// Calls body(block, its first term, its number of terms).
template <class Body>
SASE_INLINE void each_block(Index depth, Body body) {
  const Index terms = block_depth(depth);
  for (Index k = 0; k < depth; k += terms) body(k / terms, k, least(terms, depth - k));
}

// A view of rounded_floats(lines, depth) floats.
struct Rounded {
  float* memory;  // each block's steps and spikes, and then all the pairs
  Index lines, depth;
  enum Layout { kByRows, kByColumns, kInPanels } layout;  // A, A from its transpose, and B

  float* steps(Index block) const { return memory + 2 * block * round_up(lines, kGroup); }
  float* spikes(Index block) const { return steps(block) + round_up(lines, kGroup); }
  Spikes spikes_at(Index block, Index column) const { return load<Spikes>(spikes(block) + column); }

  Matrix pairs() const {
    float* data = steps(ceil_div(depth, kRoundedDepth));
    if (layout == kInPanels) return panels(data, ceil_div(depth, 2));
    // An odd number of cache lines, so that rows fall into different sets.
    const Index width = layout == kByRows ? ceil_div(depth, 2) : lines;
    return row_major(data, (ceil_div(width, kGroup) | 1) * kGroup);
  }

  Scalars as_a() const {
    const Matrix all = pairs();
    if (layout == kByRows) return {all.data, all.row_stride, 1};
    return {all.data, 1, all.row_stride};
  }

  float coarsest_step(Index block, Range some) const {
    Vec found = {};
    for (Index i = some.begin; i < some.end; i += kLanes) {
      found = at_least(found, read_lanes<Float32>(steps(block) + i, 1, some.end - i));
    }
    return max_lanes(found);
  }
};

}  // namespace
}  // namespace sase
