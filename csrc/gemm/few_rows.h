// Products whose A has too few rows to repay packing B. B is read in place, in any dtype, and no
// byte beyond it is read. A's rows are contiguous, and the arithmetic is float32.
#pragma once

#include "gemm/blocking.h"

namespace sase {
namespace {

// Dot products of `Rows` rows with up to kLanes / Rows columns: one register for each.
template <int Rows, class Type>
SASE_INLINE void dot_tile(float* c, Index c_stride, StridedView a, const typename Type::Element* b,
                          Index b_stride, Index columns, Index depth) {
  constexpr int kColumns = kLanes / Rows;
  Vec sums[kLanes] = {};
  const auto step = [&](Index k, Index lanes) SASE_INLINED {
    Vec rows[Rows];
    SASE_UNROLL
    for (int i = 0; i < Rows; ++i) rows[i] = read_lanes<Float32>(a.from(i, 0).data + k, 1, lanes);
    SASE_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const Vec column = read_lanes<Type>(b + min(j, columns - 1) * b_stride + k, 1, lanes);
      SASE_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i * kColumns + j] += rows[i] * column;
    }
  };
  Index k = 0;
  for (; k + kLanes <= depth; k += kLanes) step(k, kLanes);
  if (k < depth) step(k, depth - k);

  float dots[2 * kLanes] = {};
  store(dots, reduce_each(sums, Plus{}));
  SASE_UNROLL
  for (int i = 0; i < Rows; ++i) {
    write_lanes<Float32>(c + i * c_stride, load(dots + i * kColumns), min(columns, kColumns));
  }
}

// C = A B, where B's columns are contiguous and `b_stride` apart, as in an nn.Linear's weight.
inline void few_rows_by_columns(float* c, Index c_stride, StridedView a, TypedPointer b,
                                Index b_stride, GemmSize size) {
  SASE_CHECK(size.k > 0 && size.first_column == 0 && a.column_stride == 1);
  with_dtype(b.dtype, [&](auto type) {
    using Type = decltype(type);
    const auto* columns = static_cast<const typename Type::Element*>(b.data);
    for (Index left = 0; left < size.n; left += kLanes) {
      const Index right = min(left + kLanes, size.n);
      Index i = 0;
      const auto take = [&](auto rows) SASE_INLINED {
        for (; i + rows.value <= size.m; i += rows.value) {
          for (Index j = left; j < right; j += kLanes / rows.value) {
            dot_tile<decltype(rows)::value, Type>(c + i * c_stride + j, c_stride, a.from(i, 0),
                                                  columns + j * b_stride, b_stride, right - j,
                                                  size.k);
          }
        }
      };
      take(Constant<4>{}), take(Constant<2>{}), take(Constant<1>{});
    }
  });
}

// C += A B, where B's rows are contiguous and `b_stride` apart.
inline void few_rows_by_rows(float* c, Index c_stride, StridedView a, TypedPointer b,
                             Index b_stride, GemmSize size) {
  SASE_CHECK(size.k > 0 && size.first_column == 0 && a.column_stride == 1);
  with_dtype(b.dtype, [&](auto type) {
    using Type = decltype(type);
    const auto* rows = static_cast<const typename Type::Element*>(b.data);
    Index k = 0;
    const auto take = [&](auto terms) SASE_INLINED {  // rows of B that are held in registers
      constexpr int N = decltype(terms)::value;
      for (; k + N <= size.k; k += N) {
        for (Index j = 0; j < size.n; j += kLanes) {
          Vec held[N];
          SASE_EACH(t) held[t] = read_lanes<Type>(rows + (k + t) * b_stride + j, 1, size.n - j);
          for (Index i = 0; i < size.m; ++i) {
            float* to = c + i * c_stride + j;
            Vec sum = {};
            SASE_EACH(t) sum += a.from(i, k).data[t] * held[t];
            write_lanes<Float32>(to, read_lanes<Float32>(to, 1, size.n - j) + sum, size.n - j);
          }
        }
      }
    };
    take(Constant<8>{}), take(Constant<1>{});
  });
}

}  // namespace
}  // namespace sase
