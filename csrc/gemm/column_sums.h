// The product with a row of ones, which is a bias's gradient.
#pragma once

#include "gemm/views.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

// The `first` sums overwrite `to`. `from` is row-major, and is read in whole vectors.
inline void add_column_sums(float* to, bool first, Matrix from, Index rows, Index columns) {
  for (Index j = 0; j < columns; j += kLanes) {
    Vec even = {}, odd = {};
    const float* column = from.at(0, j);
    for (Index i = 0; i + 1 < rows; i += 2) {
      even += load(column + i * from.row_stride), odd += load(column + (i + 1) * from.row_stride);
    }
    if (rows % 2) even += load(column + (rows - 1) * from.row_stride);
    const Vec before = first ? Vec{} : read_lanes<Float32>(to + j, 1, columns - j);
    write_lanes<Float32>(to + j, before + (even + odd), columns - j);
  }
}

}  // namespace
}  // namespace sase
