// The layout of an operand that is quantised to int16. quantize.h fills it.
//
// A line is a row of A or a column of B. Each block of a line's depth has a scale of its own, and
// its numbers are whole multiples of that scale. Two neighbours in depth make one 32-bit word.
#pragma once

#include "gemm/views.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

constexpr float kNotQuantized = kInfinity;  // in place of a scale: the block falls back to float32

// Terms of a block that are left out of a vector of B's columns, and are added in float32.
struct Outliers {
  static constexpr int kCapacity = 2 * kLanes - 1;
  std::uint16_t count, terms[kCapacity];
};
static_assert(sizeof(Outliers) == sizeof(Vec));

inline Index block_depth(Index depth) {
  return round_up(ceil_div(depth, ceil_div(depth, kInt16BlockDepth)), kMaxLanes);
}

// Calls body(block, its first term, its number of terms).
template <class Body>
SASE_INLINE void each_block(Index depth, Body body) {
  const Index terms = block_depth(depth);
  for (Index k = 0; k < depth; k += terms) body(k / terms, k, min(terms, depth - k));
}

// A view of int16_matrix_floats(lines, depth) floats.
struct Int16Matrix {
  float* memory;  // each block's scales and outliers, and then all the pairs
  Index lines, depth;
  enum Layout { kByRows, kByColumns, kInPanels } layout;  // A, A from its transpose, and B

  float* scales(Index block) const { return memory + 2 * block * round_up(lines, kMaxLanes); }
  float* outliers(Index block) const { return scales(block) + round_up(lines, kMaxLanes); }
  Outliers outliers_at(Index block, Index column) const {
    return load<Outliers>(outliers(block) + column);
  }

  Matrix pairs() const {
    float* data = scales(ceil_div(depth, kInt16BlockDepth));
    if (layout == kInPanels) return panels(data, ceil_div(depth, 2));
    return row_major(data, padded_stride(layout == kByRows ? ceil_div(depth, 2) : lines));
  }

  StridedView as_a() const {
    const Matrix all = pairs();
    if (layout == kByRows) return {all.data, all.row_stride, 1};
    return {all.data, 1, all.row_stride};
  }

  float max_scale(Index block, Range some) const {
    Vec found = {};
    for (Index i = some.begin; i < some.end; i += kLanes) {
      found = at_least(found, read_lanes<Float32>(scales(block) + i, 1, some.end - i));
    }
    return max_lanes(found);
  }
};

}  // namespace
}  // namespace sase
