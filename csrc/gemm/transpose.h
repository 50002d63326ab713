// Transposing between a caller's own buffers of floats, which have room for whole squares.
#pragma once

#include "gemm/views.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

// The square of kLanes by kLanes that starts at from[row, column].
SASE_INLINE void transpose_square_at(Matrix to, Matrix from, Index row, Index column) {
  const float* source = from.at(row, column);
  float* target = to.at(column, row);
  Vec square[kLanes];
  SASE_UNROLL
  for (int k = 0; k < kLanes; ++k) square[k] = load(source + k * from.row_stride);
  transpose_square(square);
  SASE_UNROLL
  for (int k = 0; k < kLanes; ++k) store(target + k * to.row_stride, square[k]);
}

inline void transpose_rows(Matrix to, Matrix from, Range rows, Index columns) {
  for (Index j = 0; j < columns; j += kLanes) {
    for (Index i = rows.begin; i < rows.end; i += kLanes) transpose_square_at(to, from, i, j);
  }
}

inline void transpose(Matrix to, Matrix from, Index rows, Index columns) {
  transpose_rows(to, from, {0, rows}, columns);
}

}  // namespace
}  // namespace sase
