// The GEMM in float32.
#pragma once

#include "gemm/blocking.h"
#include "gemm/operands.h"

namespace sase {
namespace {

struct Float32Dot {
  using Lanes = Vec;
  static constexpr bool kScaled = false;
  static constexpr Index kPerWord = 1;
  static constexpr Dtype kDtype = kFloat32;
  static constexpr OperandB::Kind kBFormat = OperandB::kFloats;

#ifdef __aarch64__
  // NEON multiplies by one lane, so nothing is broadcast. Left to themselves, GCC and Clang load
  // all of a step's A first, and spill sums to make room. The clobber keeps each load by its row.
  static constexpr bool kInAssembly = true;

  static SASE_INLINE float broadcast(const float* from) { return *from; }

  template <int N, class FirstLane>
  static SASE_INLINE void multiply_add(Vec (&sums)[N], FirstLane a, const Vec (&b)[N]) {
    SASE_EACH(j) {
      asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sums[j]) : "w"(b[j]), "w"(a) : "memory");
    }
  }
#else
  static constexpr bool kInAssembly = false;

  static SASE_INLINE Vec broadcast(const float* from) { return splat(*from); }

  template <int N>
  static SASE_INLINE void multiply_add(Vec (&sums)[N], Vec a, const Vec (&b)[N]) {
    SASE_EACH(j) sums[j] += a * b[j];
  }
#endif

  template <class Type, class Element>
  static SASE_INLINE Vec pack_k_major(Type, const Element* from, Index count) {
    return read_lanes<Type>(from, 1, count);
  }

  template <class Type, class Element>
  static SASE_INLINE Vec pack_mn_major(Type, const Element* from, const Element*, Index count) {
    return read_lanes<Type>(from, 1, count);
  }
};

// Both operands in place.
template <class Epilogue>
SASE_INLINE void float32_gemm(Matrix c, Beta beta, StridedView a, Matrix b, GemmSize size,
                              Prefetch* prefetch, const Epilogue& epilogue) {
  const Index kc = even_depth(size.k, kKc);
  each_tile(size, kc, kc, [&](const TileRange& tile) SASE_INLINED {
    MicroKernelArgs args = args_for(tile, tile.depth, c, beta, a, b);
    run_tile<Float32Dot>(args, tile, prefetch, c, size.k, epilogue);
  });
}

}  // namespace
}  // namespace sase
