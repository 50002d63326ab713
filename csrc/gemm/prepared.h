// Operands that are put into an arithmetic's form once, for many products. A caller then needs no
// code of its own for any arithmetic:
//
//   pack_b_rows or pack_b_columns    into words_of(b)
//   quantize_b(b, limits)            once all of it is packed
//   transpose_a(b.arithmetic, ..)    if A is stored transposed
//   prepare_a(a, m, b, ..)           for products with that B, or with some of its columns
#pragma once

#include "gemm/int16/quantize.h"
#include "gemm/multiply.h"
#include "gemm/transpose.h"

namespace sase {
namespace {

inline Matrix words_of(const PackedB& b) {
  return panels(b.words, is_bfloat16(b.arithmetic) ? ceil_div(b.k, 2) : b.k);
}

inline Int16Matrix integers_of(const PackedB& b) {
  return {b.int16, b.n, b.k, Int16Matrix::kInPanels};
}

// B is divided by the norms of its rows, and each A will be multiplied by them.
inline void quantize_b(const PackedB& b, Limits limits) {
  if (!is_int16(b.arithmetic)) return;
  const Matrix words = words_of(b);
  for (Index k = 0; k < b.k; k += kLanes) {
    Vec norms = {};
    for (Index j = 0; j < b.n; j += kNr) {
      norms += row_norms({words.at(0, j), words.row_stride, 1}, k, b.k, min(kNr, b.n - j));
    }
    set_equilibration(b.factors, k, b.k, norms);
  }
  quantize_columns(integers_of(b), words, {0, b.n}, b.factors.inverses, limits);
}

// Both steps, for a B [k, n] of data that no activation follows, such as a weight gradient's
// tokens. row(i) is a TypedPointer, and `room` is at least as large.
template <class Row>
PackedB pack_and_quantize_rows(PackedB room, Index k, Index n, Row row) {
  room.k = k, room.n = n;
  pack_b_rows(room.arithmetic, words_of(room), row, k, n);
  quantize_b(room, kFinite);
  return room;
}

struct PreparedA {
  OperandA operand;
  Int16Matrix integers;
  Index m;
};

// A for prepare_a, from its transpose [k, m]. Both are row-major, with room for whole squares.
inline OperandA transpose_a(Arithmetic arithmetic, Matrix to, Matrix from, Index k, Index m) {
  if (!is_bfloat16(arithmetic)) {
    transpose(to, from, k, m);
    return {to.data, to.row_stride, 1};
  }
  arithmetic == kBFloat16Dot ? transpose_into_pairs<BFloat16Instructions>(to, from, k, m)
                             : transpose_into_pairs<BFloat16Model>(to, from, k, m);
  return {to.data, 2 * to.row_stride, 1, kBFloat16};
}

// `a` has contiguous rows, and stays in use. It holds floats, unless the arithmetic is bfloat16.
// `memory` holds prepared_a_floats(m, b.k).
inline PreparedA prepare_a(OperandA a, Index m, const PackedB& b, float* memory, Limits limits) {
  SASE_CHECK(a.column_stride == 1 && (a.dtype == kFloat32 || is_bfloat16(b.arithmetic)));
  PreparedA to = {a, {memory, m, b.k, Int16Matrix::kByRows}, m};
  if (is_int16(b.arithmetic)) quantize_rows(to.integers, 0, a.floats(), m, b.factors.norms, limits);
  if (is_bfloat16(b.arithmetic) && !reads_in_place<BFloat16Model>(a, b.k)) {
    const StridedView pairs = b.arithmetic == kBFloat16Dot
                                  ? pack_a<BFloat16Packing<BFloat16Instructions>>(memory, a, m, b.k)
                                  : pack_a<BFloat16Packing<BFloat16Model>>(memory, a, m, b.k);
    to.operand = {pairs.data, 2 * pairs.row_stride, 1, kBFloat16};
  }
  return to;
}

// Those columns of C, with kOverwrite or kAccumulate.
template <class Epilogue = NoEpilogue>
void gemm(Matrix c, Beta beta, const PreparedA& a, const PackedB& b, Range columns,
          Prefetch* prefetch = nullptr, const Epilogue& epilogue = {}) {
  SASE_CHECK(columns.end <= b.n);
  const Int16Operands int16 = {a.integers, integers_of(b)};
  const Index k = is_bfloat16(b.arithmetic) ? round_up(b.k, 2) : b.k;  // both end with a zero
  gemm(c, beta, a.operand, packed_b(b.arithmetic, words_of(b)),
       {a.m, columns.end, k, columns.begin}, {b.arithmetic, nullptr, prefetch, &int16}, epilogue);
}

}  // namespace
}  // namespace sase
