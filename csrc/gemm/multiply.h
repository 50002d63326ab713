// The GEMM in float32 or bfloat16, on operands in any form.
#pragma once

#include "gemm/bf16/pack.h"
#include "gemm/convert.h"
#include "gemm/float32.h"

namespace sase {
namespace {

template <class Epilogue = NoEpilogue>
void gemm(Matrix c, Beta beta, OperandA a, const OperandB& b, GemmSize size,
          const GemmOptions& options = {}, const Epilogue& epilogue = {}) {
  check_gemm(c, size);
  SASE_CHECK(!is_int16(options.arithmetic));
  if (options.arithmetic == kBFloat16Dot) {
    converting_gemm<BFloat16Packing<BFloat16Instructions>>(c, beta, a, b, size, options, epilogue);
  } else if (options.arithmetic == kBFloat16Model) {
    converting_gemm<BFloat16Packing<BFloat16Model>>(c, beta, a, b, size, options, epilogue);
  } else if (a.dtype != kFloat32 || b.kind != OperandB::kFloats) {
    converting_gemm<Float32Dot>(c, beta, a, b, size, options, epilogue);
  } else {
    float32_gemm(c, beta, a.floats(), b.matrix, size, options.prefetch, epilogue);
  }
}

// An epilogue that writes the result to a contiguous matrix of any dtype, with `n` columns.
struct WriteTo {
  static constexpr bool kKeepsC = false;
  TypedPointer matrix;
  Index n;
  Arithmetic arithmetic;

  template <int N>
  SASE_INLINE void operator()(Vec (&values)[N], Index row, Index column) const {
    with_result_dtype(matrix.dtype, arithmetic, [&](auto type) SASE_INLINED {
      using Type = decltype(type);
      auto* to = static_cast<typename Type::Element*>(matrix.data) + row * n + column;
      __builtin_prefetch(to + kMr * n, 1);  // for the register tile below this one
      __builtin_prefetch(to + kMr * n + kNr / 2, 1);
      SASE_EACH(j) {
        write_lanes<Type>(to + j * kLanes, values[j], j + 1 < N ? kLanes : n - column - j * kLanes);
      }
    });
  }
};

// How pack_b_rows leaves B.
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

}  // namespace
}  // namespace sase
