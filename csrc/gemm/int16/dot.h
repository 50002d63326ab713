// The arithmetics on pairs of int16.
#pragma once

#include "simd/vectors.h"

namespace sase {
namespace {

// Each lane gains low(a) low(b) + high(a) high(b), exactly. Every form gives the same integers.
struct Int16Dot {
  using Lanes = Ints;
  static constexpr bool kScaled = true, kInAssembly = true;
  static constexpr Index kPerWord = 2;
  static SASE_INLINE Ints broadcast(const float* from) { return Ints{} + load<std::int32_t>(from); }

#if defined(__AVX512BW__) || (defined(__AVX2__) && SASE_VECTOR_BYTES == 32)
  // Given intrinsics, GCC makes all the tile's products first and runs out of registers.
  template <int N>
  static SASE_INLINE void multiply_add(Ints (&sums)[N], Ints a, const Ints (&b)[N]) {
    Ints products;
    if constexpr (N == 2) {  // Zen 3 fills its pipes better when both multiplications come first
      asm("vpmaddwd %[b0], %[a], %[products]\n\t"
          "vpmaddwd %[b1], %[a], %[a]\n\t"
          "vpaddd %[products], %[sum0], %[sum0]\n\t"
          "vpaddd %[a], %[sum1], %[sum1]"
          : [sum0] "+v"(sums[0]), [sum1] "+v"(sums[1]), [a] "+&v"(a), [products] "=&v"(products)
          : [b0] "v"(b[0]), [b1] "v"(b[1]));
    } else {
      SASE_EACH(j) {
        asm("vpmaddwd %[b], %[a], %[products]\n\t"
            "vpaddd %[products], %[sum], %[sum]"
            : [sum] "+v"(sums[j]), [products] "=&v"(products)
            : [a] "v"(a), [b] "v"(b[j]));
      }
    }
  }
#else
  template <int N>
  static SASE_INLINE void multiply_add(Ints (&sums)[N], Ints a, const Ints (&b)[N]) {
    const auto low = [](Ints x) { return (Ints)((Bits)x << 16) >> 16; };
    SASE_EACH(j) sums[j] += low(a) * low(b[j]) + (a >> 16) * (b[j] >> 16);
  }
#endif
};

// The same in one instruction. Written out, it needs no copy of the kernels with other flags.
#if defined(__AVX512BW__)
#define SASE_VNNI "vpdpwssd"
#elif defined(__AVX2__) && SASE_VECTOR_BYTES == 32 && __has_include(<avxvnniintrin.h>)
#define SASE_VNNI "%{vex%} vpdpwssd"
#endif

#ifdef SASE_VNNI
struct VnniDot : Int16Dot {
  template <int N>
  static SASE_INLINE void multiply_add(Ints (&sums)[N], Ints a, const Ints (&b)[N]) {
    SASE_EACH(j) asm(SASE_VNNI " %2, %1, %0" : "+v"(sums[j]) : "v"(a), "v"(b[j]));
  }
};
#else
using VnniDot = Int16Dot;
#endif

}  // namespace
}  // namespace sase
