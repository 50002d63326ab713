// The GEMM by itself, as each instruction set offers it to the tests and the profiler.
#pragma once

#include "base/record.h"
#include "gemm/types.h"

namespace sase {

// C = beta C + A B. With biases, C = relu(that + row_bias + column_bias), as an epilogue.
// clang-format off
#define SASE_GEMM_ARGS(X)                                                                        \
  X(Arithmetic, arithmetic)                                                                      \
  X(Index, m)                                                                                    \
  X(Index, n)                                                                                    \
  X(Index, k)                                                                                    \
  X(Index, first_column)                                                                         \
  X(TypedPointer, a)                                                                             \
  X(Index, a_row_stride)                                                                         \
  X(Index, a_column_stride)                                                                      \
  X(TypedPointer, b)                                                                             \
  X(Index, b_stride)                                                                             \
  X(bool, pack_b)               /* or else it is read in place */                                \
  X(bool, b_by_columns)         /* to be packed, and b_stride is between columns */               \
  X(bool, few_rows)             /* B is read in place either way; by columns, beta is 0 */       \
  X(bool, summed_in_order)                                                                       \
  X(float*, c)                                                                                   \
  X(Index, c_stride)                                                                             \
  X(bool, accumulate)           /* beta is 1, and not 0 */                                       \
  X(const float*, beta)         /* [m], in the place of either */                                \
  X(const float*, row_bias)     /* [m] */                                                        \
  X(const float*, column_bias)  /* [n] */
// clang-format on

SASE_RECORD(GemmArgs, SASE_GEMM_ARGS);

struct GemmBuffers {
  float *b, *scratch, *int16_a, *int16_b;
  const std::uint16_t** rows_of_b;
  Equilibration factors;
};

struct StandaloneGemm {
  void (*run)(const GemmArgs&, const GemmBuffers&);
  double (*float32_peak)(Index steps), (*bfloat16_peak)(Index steps);
};

}  // namespace sase
