// An epilogue changes C's finished values before they are stored, as a bias or an activation does:
//
//   template <int N> void operator()(Vec (&values)[N], Index row, Index column) const;
//
// `values` is one row of the register tile: N vectors of C from [row, column] on. Every element of
// C is seen once. Lanes beyond C's last column hold anything, and are dropped. If its
// kKeepsC is false, it stores the result elsewhere itself, and C may be left with anything.
#pragma once

#include "gemm/views.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

struct NoEpilogue {
  static constexpr bool kKeepsC = true;
  template <int N>
  SASE_INLINE void operator()(Vec (&)[N], Index, Index) const {}
};

template <class Epilogue>
constexpr bool kHasEpilogue = true;
template <>
[[maybe_unused]] constexpr bool kHasEpilogue<NoEpilogue> = false;

// For a register tile that is stored already. Tiles at C's edges take this way, so that an epilogue
// is compiled into the full micro-kernel alone.
template <int N = kNrVectors, class Epilogue>
void apply_epilogue(Matrix c, Range rows, Range columns, const Epilogue& epilogue) {
  if constexpr (N > 1) {
    if (size(columns) <= (N - 1) * kLanes) return apply_epilogue<N - 1>(c, rows, columns, epilogue);
  }
  const auto lanes = [&](int j) { return j + 1 < N ? kLanes : size(columns) - j * kLanes; };
  for (Index i = rows.begin; i < rows.end; ++i) {
    float* row = c.at(i, columns.begin);
    Vec values[N];
    SASE_EACH(j) values[j] = read_lanes<Float32>(row + j * kLanes, 1, lanes(j));
    epilogue(values, i, columns.begin);
    if constexpr (Epilogue::kKeepsC)
      SASE_EACH(j) write_lanes<Float32>(row + j * kLanes, values[j], lanes(j));
  }
}

}  // namespace
}  // namespace sase
