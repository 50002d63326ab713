// Packing matrices of any dtype into the words that an arithmetic reads. No byte beyond the given
// elements is read.
//
// A `Packing` is a Dot that can also make a vector of its words: from one row of A or column of B
// (pack_k_major), or from kPerWord neighbours in depth of many (pack_mn_major).
#pragma once

#include "gemm/bf16/pack.h"
#include "gemm/float32.h"

namespace sase {
namespace {

// `depth` rows of `width` elements into `to`. row(k, j) gives the address of the k-th from a column
// j on that starts a panel of `to`.
template <class Packing, class Type, class Row>
SASE_INLINE void pack_rows(Matrix to, Type type, Row row, Index depth, Index width) {
  for (Index k = 0; k < depth; k += Packing::kPerWord) {
    float* panel = to.data + k / Packing::kPerWord * to.row_stride;
    const auto fill = [&](bool has_odd) SASE_INLINED {
      for (Index left = 0; left < width; left += kNr, panel += to.panel_stride) {
        const auto *even = row(k, left), *odd = has_odd ? row(k + 1, left) : nullptr;
        const auto vector = [&](Index j, Index count) SASE_INLINED {
          store(panel + j, Packing::pack_mn_major(type, even + j, has_odd ? odd + j : odd, count));
        };
        if (left + kNr <= width) {
          SASE_UNROLL
          for (int j = 0; j < kNr; j += kLanes) vector(j, kLanes);
        } else {
          for (Index j = 0; left + j < width; j += kLanes) vector(j, width - left - j);
        }
      }
    };
    Packing::kPerWord == 2 && k + 1 < depth ? fill(true) : fill(false);
  }
}

// For rows in a caller's memory, each too short a stream for the CPU to foresee.
template <class Row>
SASE_INLINE auto fetching_ahead(Row row, Index depth) {
  return [=](Index k, Index j) SASE_INLINED {
    const auto* later = row(min(k + 4, depth - 1), j);
    SASE_UNROLL
    for (Index i = 0; i < kNr; i += kLineBytes / sizeof *later) __builtin_prefetch(later + i);
    return row(k, j);
  };
}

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

// How the two below leave B.
inline OperandB packed_b(Arithmetic arithmetic, Matrix b) {
  return {b, is_bfloat16(arithmetic) ? OperandB::kBFloat16Pairs : OperandB::kFloats};
}

// Packs B once for many products: `depth` rows of `width` elements, where row(k) is a TypedPointer.
template <class Row>
void pack_b_rows(Arithmetic arithmetic, Matrix b, Row row, Index depth, Index width) {
  with_dtype(row(0).dtype, [&](auto type) {
    const auto address = [&](Index k, Index j) SASE_INLINED {
      return static_cast<const typename decltype(type)::Element*>(row(k).data) + j;
    };
    const auto typed = fetching_ahead(address, depth);
    is_bfloat16(arithmetic)
        ? pack_rows<BFloat16Packing<BFloat16Model>>(b, type, typed, depth, width)
        : pack_rows<Float32Dot>(b, type, typed, depth, width);
  });
}

template <class Packing, class Type, class Column>
SASE_INLINE void pack_columns(Matrix b, Type type, Column column, Index depth, Index width) {
  constexpr Index kPerVector = Packing::kPerWord * kLanes;
  for (Index j = 0; j < width; j += kLanes) {
    const typename Type::Element* columns[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      columns[i] = static_cast<const typename Type::Element*>(column(min(j + i, width - 1)));
    }
    const auto square_at = [&](Index k, Index lanes, Index left) SASE_INLINED {
      Vec square[kLanes] = {};
      SASE_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i >= lanes) continue;
        const auto* from = columns[i] + k;
        __builtin_prefetch(from + 4 * kLineBytes / sizeof *from);
        square[i] = Packing::pack_k_major(type, from, left);
      }
      transpose_square(square);
      float* to = b.at(k / Packing::kPerWord, j);
      SASE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to + i * b.row_stride, square[i]);
    };
    Index k = 0;
    for (; j + kLanes <= width && k + kPerVector <= depth; k += kPerVector) {
      square_at(k, kLanes, kPerVector);
    }
    for (; k < depth; k += kPerVector) square_at(k, width - j, depth - k);
  }
}

// The same from `width` contiguous columns, as an nn.Linear's weight has them. column(j) is an
// address, and `b` is in panels.
template <class Column>
void pack_b_columns(Arithmetic arithmetic, Matrix b, Dtype dtype, Column column, Index depth,
                    Index width) {
  with_dtype(dtype, [&](auto type) {
    is_bfloat16(arithmetic)
        ? pack_columns<BFloat16Packing<BFloat16Model>>(b, type, column, depth, width)
        : pack_columns<Float32Dot>(b, type, column, depth, width);
  });
}

}  // namespace
}  // namespace sase
