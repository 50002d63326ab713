// Putting operands into the layout that the GEMM reads.
#pragma once

#include "gemm/views.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

// `width` elements of any dtype into the first row of `to`, with zeros up to a whole vector.
template <class Type>
SASE_INLINE void pack_row(Matrix to, const typename Type::Element* from, Index width) {
  Index j = 0;
  for (float* panel = to.data; j + kNr <= width; j += kNr, panel += to.panel_stride) {
    SASE_UNROLL
    for (int k = 0; k < kNr; k += kLanes) {
      store(panel + k, read_lanes<Type>(from + j + k, 1, kLanes));
    }
  }
  for (; j < width; j += kLanes) store(to.at(0, j), read_lanes<Type>(from + j, 1, width - j));
}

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

// Both matrices have room for whole squares.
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
