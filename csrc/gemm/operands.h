// A and B as callers have them. The GEMM converts what its arithmetic cannot read in place.
#pragma once

#include "gemm/views.h"

namespace sase {
namespace {

// Any dtype. One that has to be converted needs a stride of 1 along either axis.
struct OperandA {
  const void* data;
  Index row_stride, column_stride;  // in elements
  Dtype dtype = kFloat32;

  OperandA from(Index row, Index column) const {
    const Index bytes = (row * row_stride + column * column_stride) * element_bytes(dtype);
    return {static_cast<const char*>(data) + bytes, row_stride, column_stride, dtype};
  }
  StridedView floats() const {
    return {static_cast<const float*>(data), row_stride, column_stride};
  }
};

// A contiguous [rows, columns].
inline OperandA row_major_a(TypedPointer matrix, Index columns) {
  return {matrix.data, columns, 1, matrix.dtype};
}

// Rows of bfloat16, each contiguous, wherever they lie.
using RowPointers = const std::uint16_t* const*;

struct OperandB {
  enum Kind { kFloats, kBFloat16Pairs, kBFloat16Rows } kind;
  Matrix matrix;  // of floats, or of words that each hold two neighbours in depth
  RowPointers rows = nullptr;

  OperandB(Matrix words, Kind holds = kFloats) : kind(holds), matrix(words) {}
  OperandB(RowPointers pointers) : kind(kBFloat16Rows), matrix{}, rows(pointers) {}
};

struct Int16Operands;

struct GemmOptions {
  Arithmetic arithmetic = kFloat32Fma;
  float* scratch = nullptr;  // kGemmScratchFloats, if an operand has to be converted
  Prefetch* prefetch = nullptr;
  const Int16Operands* int16 = nullptr;  // read by those arithmetics alone
};

}  // namespace
}  // namespace sase
