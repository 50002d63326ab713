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

// C = beta C
inline void apply_beta(float* c, Index c_stride, Beta beta, Index rows, Index columns) {
  for (Index i = 0; i < rows; ++i, c += c_stride) {
    const float* factor = beta.from_row(i).values;
    if (factor && *factor == 1.f) continue;
    for (Index j = 0; j < columns; j += kLanes) {
      const Vec scaled = factor ? *factor * read_lanes<Float32>(c + j, 1, columns - j) : Vec{};
      write_lanes<Float32>(c + j, scaled, columns - j);
    }
  }
}

// C += A B for N vectors of columns from j on, with `Depth` rows of B held in registers.
template <int N, class Type, int Depth>
SASE_INLINE void axpy_tile(float* c, Index c_stride, StridedView a,
                           const typename Type::Element* const (&b)[Depth], Index rows, Index j,
                           Index lanes) {
  Vec held[Depth][N];
  SASE_UNROLL
  for (int k = 0; k < Depth; ++k) {
    SASE_EACH(v) held[k][v] = read_lanes<Type>(b[k] + j + v * kLanes, 1, lanes);
  }
  for (Index i = 0; i < rows; ++i) {
    Vec sums[N] = {};
    SASE_UNROLL
    for (int k = 0; k < Depth; ++k) SASE_EACH(v) sums[v] += a.from(i, 0).data[k] * held[k][v];
    SASE_EACH(v) {
      float* to = c + i * c_stride + j + v * kLanes;
      write_lanes<Float32>(to, read_lanes<Float32>(to, 1, lanes) + sums[v], lanes);
    }
  }
}

// C = beta C + A B, where row(k) is a TypedPointer to a contiguous row of B. All have one dtype.
template <class Row>
void few_rows_by_rows(float* c, Index c_stride, Beta beta, StridedView a, Row row, GemmSize size) {
  SASE_CHECK(size.k > 0 && size.first_column == 0 && a.column_stride == 1);
  constexpr int kVectors = kNrVectors - 1;  // eight rows of them take half the registers
  apply_beta(c, c_stride, beta, size.m, size.n);
  with_dtype(row(0).dtype, [&](auto type) {
    using Type = decltype(type);
    using Element = typename Type::Element;
    Index k = 0;
    const auto take = [&](auto depth) SASE_INLINED {
      constexpr int N = decltype(depth)::value;
      for (; k + N <= size.k; k += N) {
        const Element* b[N];
        SASE_EACH(i) b[i] = static_cast<const Element*>(row(k + i).data);
        Index j = 0;
        for (; j + kVectors * kLanes <= size.n; j += kVectors * kLanes) {
          axpy_tile<kVectors, Type>(c, c_stride, a.from(0, k), b, size.m, j, kLanes);
        }
        for (; j < size.n; j += kLanes) {
          axpy_tile<1, Type>(c, c_stride, a.from(0, k), b, size.m, j, size.n - j);
        }
      }
    };
    take(Constant<8>{}), take(Constant<4>{}), take(Constant<1>{});
  });
}

}  // namespace
}  // namespace sase
