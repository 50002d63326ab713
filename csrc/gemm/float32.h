// The GEMM in float32.
#pragma once

#include "gemm/blocking.h"
#include "gemm/operands.h"

namespace sase {
namespace {

struct Float32Dot {
  using Lanes = Vec;
  static constexpr bool kScaled = false, kInAssembly = false;
  static constexpr Index kPerWord = 1;
  static constexpr Dtype kDtype = kFloat32;
  static constexpr OperandB::Kind kKind = OperandB::kFloats;

  static SASE_INLINE Vec broadcast(const float* from) { return splat(*from); }

  template <int N>
  static SASE_INLINE void multiply_add(Vec (&sums)[N], Vec a, const Vec (&b)[N]) {
    SASE_EACH(j) sums[j] += a * b[j];
  }

  template <class Type, class Element>
  static SASE_INLINE Vec along_depth(Type, const Element* from, Index count) {
    return read_lanes<Type>(from, 1, count);
  }

  template <class Type, class Element>
  static SASE_INLINE Vec across_lines(Type, const Element* from, const Element*, Index count) {
    return read_lanes<Type>(from, 1, count);
  }
};

// Both operands in place.
template <class Epilogue>
SASE_INLINE void float32_gemm(Matrix c, Beta beta, StridedView a, Matrix b, GemmSize size,
                              Prefetch* prefetch, const Epilogue& epilogue) {
  const Index kc = even_depth(size.k, kKc);
  each_tile(size, kc, kc, [&](const TileRange& tile) SASE_INLINED {
    run_tile<Float32Dot>(args_for(tile, tile.depth, c, beta, a, b), tile, prefetch, c, size.k,
                         epilogue);
  });
}

// The register tile with no loads: this core's peak, for the profiler. Returns the operations done.
inline double fma_loop(Index steps) {
  volatile float opaque = 0.5f;
  const Vec factor = splat(opaque);
  Vec sums[kMr * kNrVectors];
  for (Vec& sum : sums) sum = splat(opaque);
  for (Index i = 0; i < steps; ++i) {
    SASE_UNROLL
    for (int row = 0; row < kMr; ++row) {
      SASE_UNROLL
      for (int j = row * kNrVectors; j < (row + 1) * kNrVectors; ++j) {
        sums[j] = sums[j] * factor + factor;
      }
    }
  }
  for (const Vec& sum : sums) opaque = sum_lanes(sum);
  return 2.0 * kMr * kNr * static_cast<double>(steps);
}

}  // namespace
}  // namespace sase
