// Transposing matrices.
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

// This and the next are for buffers of floats that have room for whole squares.
inline void transpose_rows(Matrix to, Matrix from, Range rows, Index columns) {
  for (Index j = 0; j < columns; j += kLanes) {
    for (Index i = rows.begin; i < rows.end; i += kLanes) transpose_square_at(to, from, i, j);
  }
}

inline void transpose(Matrix to, Matrix from, Index rows, Index columns) {
  transpose_rows(to, from, {0, rows}, columns);
}

// Between row-major matrices of any dtype that have no such room. `from` is [rows, columns].
template <class Type, class Element>
void transpose_exactly(Element* to, Index to_stride, const Element* from, Index from_stride,
                       Index rows, Index columns) {
  const auto square_at = [=](Index i, Index j, Index height, Index width) SASE_INLINED {
    Vec square[kLanes] = {};
    SASE_UNROLL
    for (int k = 0; k < kLanes; ++k) {
      if (k < height) square[k] = read_lanes<Type>(from + (i + k) * from_stride + j, 1, width);
    }
    transpose_square(square);
    SASE_UNROLL
    for (int k = 0; k < kLanes; ++k) {
      if (k < width) write_lanes<Type>(to + (j + k) * to_stride + i, square[k], height);
    }
  };
  for (Index j = 0; j < columns; j += kLanes) {
    for (Index i = 0; i < rows; i += kLanes) {
      const bool whole = i + kLanes <= rows && j + kLanes <= columns;
      whole ? square_at(i, j, kLanes, kLanes) : square_at(i, j, rows - i, columns - j);
    }
  }
}

}  // namespace
}  // namespace sase
