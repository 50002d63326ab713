// An epilogue changes C's finished values before they are stored, as a bias or an activation does:
//
//   template <int N> void operator()(Vec (&values)[N], Index row, Index column) const;
//
// `values` is one row of the register tile: N vectors of C from [row, column] on. Every element of
// C is seen once. Lanes beyond C's last column hold anything, and are dropped. If its
// kStoresC is false, it stores the result elsewhere itself, and C may be left with anything.
#pragma once

#include "gemm/views.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

struct NoEpilogue {
  static constexpr bool kStoresC = true;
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
    if constexpr (Epilogue::kStoresC)
      SASE_EACH(j) write_lanes<Float32>(row + j * kLanes, values[j], lanes(j));
  }
}

// As with_dtype, for writing the results of a product in this arithmetic.
template <class Body>
SASE_INLINE void with_result_dtype(Dtype dtype, Arithmetic arithmetic, Body body) {
  if (dtype == kBFloat16 && arithmetic == kBFloat16Dot) return body(NativeBFloat16{});
  with_dtype(dtype, body);
}

// An epilogue that writes the result to a row-major matrix of any dtype, with `n` columns.
struct WriteTo {
  static constexpr bool kStoresC = false;
  TypedPointer matrix;
  Index n, stride;
  Arithmetic arithmetic;

  template <int N>
  SASE_INLINE void operator()(Vec (&values)[N], Index row, Index column) const {
    with_result_dtype(matrix.dtype, arithmetic, [&](auto type) SASE_INLINED {
      using Type = decltype(type);
      auto* to = static_cast<typename Type::Element*>(matrix.data) + row * stride + column;
      __builtin_prefetch(to + kMr * stride, 1);  // for the register tile below this one
      __builtin_prefetch(to + kMr * stride + kNr / 2, 1);
      SASE_EACH(j) {
        write_lanes<Type>(to + j * kLanes, values[j], j + 1 < N ? kLanes : n - column - j * kLanes);
      }
    });
  }
};

// An epilogue that multiplies each row by its factor, before another.
template <class Next>
struct ScaleRows {
  static constexpr bool kStoresC = Next::kStoresC;
  const float* factors;
  Next next;

  template <int N>
  SASE_INLINE void operator()(Vec (&values)[N], Index row, Index column) const {
    SASE_EACH(j) values[j] *= factors[row];
    next(values, row, column);
  }
};

}  // namespace
}  // namespace sase
