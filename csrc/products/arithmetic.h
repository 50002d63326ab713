// What a register tile adds up: products of floats, or of pairs of 16-bit integers.
#pragma once

#include "simd/vectors.h"

namespace sase {
namespace {

// Keeps a product out of an FMA. The compiler would fuse it in some tile shapes and not in others,
// and a token's scores would then depend on its place in the tile.
SASE_INLINE Vec unfused(Vec product) {
#if defined(__AVX512BW__) || (defined(__AVX2__) && SASE_VECTOR_BYTES == 32)
  asm("" : "+v"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

struct Floats {
  using Lanes = Vec;
  static constexpr bool kRounded = false;
  static SASE_INLINE Vec broadcast(const float* from) { return splat(*from); }
  static SASE_INLINE void multiply_add(Vec& sum, Vec a, Vec b) { sum += a * b; }
};

// Each lane gains low(a) low(b) + high(a) high(b), exactly. Every form gives the same integers.
struct Pairs {
  using Lanes = Ints;
  static constexpr bool kRounded = true;
  static SASE_INLINE Ints broadcast(const float* from) { return Ints{} + load<std::int32_t>(from); }

  static SASE_INLINE void multiply_add(Ints& sum, Ints a, Ints b) {
#if defined(__AVX512BW__) || (defined(__AVX2__) && SASE_VECTOR_BYTES == 32)
    Ints products;  // given intrinsics, GCC makes all the products first and runs out of registers
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#else
    const auto low = [](Ints x) { return (Ints)((Bits)x << 16) >> 16; };
    sum += low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
  }
};

// The same in one instruction. Written out, it needs no copy of the sweep with other flags.
#if defined(__AVX512BW__)
#define SASE_VNNI "vpdpwssd"
#elif defined(__AVX2__) && SASE_VECTOR_BYTES == 32 && __has_include(<avxvnniintrin.h>)
#define SASE_VNNI "%{vex%} vpdpwssd"
#endif

#ifdef SASE_VNNI
struct VnniPairs : Pairs {
  static SASE_INLINE void multiply_add(Ints& sum, Ints a, Ints b) {
    asm(SASE_VNNI " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
};
#else
using VnniPairs = Pairs;
#endif

}  // namespace
}  // namespace sase
