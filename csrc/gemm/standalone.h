// One whole product from plain matrices, through gemm.h as an operation would use it.
#pragma once

#include "gemm/gemm.h"
#include "gemm/standalone_args.h"
#include "simd/maths.h"

namespace sase {
namespace {

struct BiasRelu {
  static constexpr bool kStoresC = true;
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
  const Int16Operands to = {{buffers.int16_a, args.m, args.k, layout},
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

inline OperandB operand_b(const GemmArgs& args, const GemmBuffers& buffers) {
  const auto row = [&](Index k) { return args.b + k * args.b_stride; };
  const Matrix packed = panels(buffers.b, args.k);
  if (args.b_by_columns) {
    const auto column = [&](Index j) { return row(j).data; };
    pack_b_columns(args.arithmetic, packed, args.b.dtype, column, args.k, args.n);
  } else if (args.pack_b) {
    pack_b_rows(args.arithmetic, packed, row, args.k, args.n);
  }
  if (args.b_by_columns || args.pack_b) return packed_b(args.arithmetic, packed);
  if (args.b.dtype == kFloat32) return row_major(static_cast<float*>(args.b.data), args.b_stride);
  SASE_CHECK(args.b.dtype == kBFloat16);
  for (Index k = 0; k < args.k; ++k) {
    buffers.rows_of_b[k] = static_cast<const std::uint16_t*>(row(k).data);
  }
  return buffers.rows_of_b;
}

inline Beta beta_of(const GemmArgs& args) {
  return args.beta ? Beta{args.beta, 1} : args.accumulate ? kAccumulate : kOverwrite;
}

template <class Epilogue>
void run_gemm_with(const GemmArgs& args, const GemmBuffers& buffers, const Epilogue& epilogue) {
  const Matrix c = row_major(args.c, args.c_stride);
  const GemmSize size = {args.m, args.n, args.k, args.first_column, args.summed_in_order};
  check_gemm(c, size);
  const OperandA a = {args.a.data, args.a_row_stride, args.a_column_stride, args.a.dtype};
  const OperandB b = operand_b(args, buffers);
  Int16Operands int16 = {};
  if (is_int16(args.arithmetic) && a.dtype == kFloat32 && b.kind == OperandB::kFloats) {
    int16 = quantize_operands(args, a.floats(), b.matrix, buffers);
  }
  gemm(c, beta_of(args), a, b, size, {args.arithmetic, buffers.scratch, nullptr, &int16}, epilogue);
}

inline void run_gemm(const GemmArgs& args, const GemmBuffers& buffers) {
  if (args.few_rows) {
    const StridedView a = {static_cast<float*>(args.a.data), args.a_row_stride,
                           args.a_column_stride};
    const GemmSize size = {args.m, args.n, args.k};
    const auto row = [&](Index k) { return args.b + k * args.b_stride; };
    return args.b_by_columns
               ? few_rows_by_columns(args.c, args.c_stride, a, args.b, args.b_stride, size)
               : few_rows_by_rows(args.c, args.c_stride, beta_of(args), a, row, size);
  }
  if (!args.row_bias) return run_gemm_with(args, buffers, NoEpilogue{});
  run_gemm_with(args, buffers, BiasRelu{args.row_bias, args.column_bias, args.n});
}

// The register tile with no loads: this core's peak. Returns the floating-point operations done.
template <class Dot>
double peak_loop_of(Index steps) {
  volatile float opaque = 0.5f;
  Vec sums[kMr][kNrVectors], b[kNrVectors];
  const auto each_sum = [&](auto body) SASE_INLINED {  // unrolled, so that they stay in registers
    SASE_UNROLL
    for (int i = 0; i < kMr; ++i) {
      SASE_UNROLL
      for (int j = 0; j < kNrVectors; ++j) body(sums[i][j], b[j]);
    }
  };
  each_sum([&](Vec& sum, Vec& factor)
               SASE_INLINED { sum = splat(opaque), factor = splat(opaque); });
  for (Index step = 0; step < steps; ++step) {
    SASE_UNROLL
    for (int i = 0; i < kMr; ++i) {
      if constexpr (Dot::kInAssembly) {
        Dot::multiply_add(sums[i], b[0], b);
      } else {  // the compiler would take a constant product out of the loop
        SASE_UNROLL
        for (int j = 0; j < kNrVectors; ++j) sums[i][j] = sums[i][j] * b[0] + b[0];
      }
    }
  }
  each_sum([&](Vec sum, Vec) SASE_INLINED { opaque = sum_lanes(sum); });
  return 2.0 * kMr * kNr * Dot::kPerWord * static_cast<double>(steps);
}

constexpr StandaloneGemm standalone_gemm() {
  return {run_gemm, peak_loop_of<Float32Dot>, peak_loop_of<BFloat16Instructions>};
}

}  // namespace
}  // namespace sase
