// One whole product from plain matrices, through gemm.h as an operation would use it.
#pragma once

#include "gemm/gemm.h"
#include "gemm/kernel.h"
#include "simd/maths.h"

namespace sase {
namespace {

struct BiasRelu {
  const float *by_row, *by_column;
  Index n;

  template <int N>
  SASE_INLINE void operator()(Vec (&values)[N], Index row, Index column) const {
    SASE_EACH(j) {
      const Index first = column + j * kLanes;
      values[j] += by_row[row] + read_lanes<Float32>(by_column + first, 1, n - first);
    }
    relu(values);
  }
};

// A is divided by the norms of its columns, and B is multiplied by them.
inline Int16Operands quantize_operands(const GemmArgs& args, StridedView a, Matrix b,
                                       const GemmBuffers& buffers) {
  const bool by_rows = a.column_stride == 1;
  SASE_CHECK(by_rows || a.row_stride == 1);
  const StridedView transposed = {a.data, a.column_stride, 1};
  for (Index k = 0; k < args.k; k += kLanes) {
    set_equilibration(
        buffers.factors, k, args.k,
        by_rows ? column_norms(a, k, args.k, args.m) : row_norms(transposed, k, args.k, args.m));
  }
  const auto layout = by_rows ? Int16Matrix::kByRows : Int16Matrix::kByColumns;
  const Int16Operands to = {args.arithmetic,
                            {buffers.int16_a, args.m, args.k, layout},
                            {buffers.int16_b, args.n, args.k, Int16Matrix::kInPanels}};
  if (by_rows) {
    quantize_rows(to.a, 0, a, args.m, buffers.factors.inverses, kUniform);
  } else {
    quantize_columns(to.a, row_major(const_cast<float*>(a.data), a.column_stride), {0, args.m},
                     buffers.factors.inverses, kUniform);
  }
  quantize_columns(to.b, b, {0, args.n}, buffers.factors.norms, kUniform);
  return to;
}

template <class Epilogue>
void run_gemm_with(const GemmArgs& args, const GemmBuffers& buffers, const Epilogue& epilogue) {
  const Matrix c = row_major(args.c, args.c_stride);
  const GemmSize size = {args.m, args.n, args.k, args.first_column};
  check_gemm(c, size);
  const Beta beta = args.beta ? Beta{args.beta, 1} : args.accumulate ? kAccumulate : kOverwrite;
  const StridedView a = {args.a, args.a_row_stride, args.a_column_stride};
  const Matrix b = args.pack_b ? panels(buffers.b, args.k) : row_major(args.b, args.b_stride);
  for (Index k = 0; args.pack_b && k < args.k; ++k) {
    pack_row<Float32>(b.from_row(k), args.b + k * args.b_stride, args.n);
  }
  if (is_int16(args.arithmetic)) {
    gemm(c, beta, a, b, quantize_operands(args, a, b, buffers), size, nullptr, epilogue);
  } else {
    gemm(c, beta, a, b, size, nullptr, epilogue);
  }
}

inline void run_gemm(const GemmArgs& args, const GemmBuffers& buffers) {
  if (!args.row_bias) return run_gemm_with(args, buffers, NoEpilogue{});
  run_gemm_with(args, buffers, BiasRelu{args.row_bias, args.column_bias, args.n});
}

constexpr GemmKernel gemm_entry_points() { return {run_gemm, fma_loop}; }

}  // namespace
}  // namespace sase
