// Choosing the code for an arithmetic and a form of the operands.
#pragma once

#include "gemm/convert.h"
#include "gemm/int16/multiply.h"

namespace sase {
namespace {

template <class Epilogue = NoEpilogue>
void gemm(Matrix c, Beta beta, OperandA a, const OperandB& b, GemmSize size,
          const GemmOptions& options = {}, const Epilogue& epilogue = {}) {
  check_gemm(c, size);
  if (is_int16(options.arithmetic)) {
    SASE_CHECK(options.int16 && a.dtype == kFloat32 && b.kind == OperandB::kFloats);
    int16_gemm(options.arithmetic, c, beta, a.floats(), b.matrix, *options.int16, size,
               options.prefetch, epilogue);
  } else if (options.arithmetic == kBFloat16Dot) {
    converting_gemm<BFloat16Packing<BFloat16Instructions>>(c, beta, a, b, size, options, epilogue);
  } else if (options.arithmetic == kBFloat16Model) {
    converting_gemm<BFloat16Packing<BFloat16Model>>(c, beta, a, b, size, options, epilogue);
  } else if (a.dtype != kFloat32 || b.kind != OperandB::kFloats) {
    converting_gemm<Float32Dot>(c, beta, a, b, size, options, epilogue);
  } else {
    float32_gemm(c, beta, a.floats(), b.matrix, size, options.prefetch, epilogue);
  }
}

}  // namespace
}  // namespace sase
