// The arithmetic on pairs of bfloat16: AVX512-BF16's instructions, and a model of each in plain
// C++. A product of two bfloat16 is exact in float32, so only the operands' own rounding costs
// accuracy.
#pragma once

#include "gemm/operands.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

struct BFloat16Model {
  using Lanes = Vec;
  static constexpr bool kScaled = false, kInAssembly = false;
  static constexpr Index kPerWord = 2;
  static constexpr Dtype kDtype = kBFloat16;
  static constexpr OperandB::Kind kBFormat = OperandB::kBFloat16Pairs;

  static SASE_INLINE Vec broadcast(const float* from) {
    return (Vec)(Bits{} + load<std::uint32_t>(from));
  }

  // vdpbf16ps adds the high halves' product, and then the low halves'. Denormals count as zero.
  template <int N>
  static SASE_INLINE void multiply_add(Vec (&sums)[N], Vec a, const Vec (&b)[N]) {
    SASE_EACH(j) sums[j] = sums[j] + high(a) * high(b[j]) + low(a) * low(b[j]);
  }

  // vcvtne2ps2bf16: `first` and then `second`, rounded to nearest even.
  static SASE_INLINE Vec narrow(Vec first, Vec second) {
    const Shorts halves[] = {BFloat16::narrow(first), BFloat16::narrow(second)};
    return load(halves);
  }

  // Each word has a lane of `even` in its low half, and that of `odd` in its high half.
  static SASE_INLINE Vec narrow_and_interleave(Vec even, Vec odd) {
    return (Vec)(zero_extend(BFloat16::narrow(even)) | zero_extend(BFloat16::narrow(odd)) << 16);
  }

 private:
  static SASE_INLINE Vec flushed(Bits x) { return (Vec)((x & 0x7f800000u) == 0u ? Bits{} : x); }
  static SASE_INLINE Vec high(Vec x) { return flushed((Bits)x & 0xffff0000u); }
  static SASE_INLINE Vec low(Vec x) { return flushed((Bits)x << 16); }
};

// Written out, the instructions need no copy of the kernels with other flags.
#ifdef __AVX512BW__
struct BFloat16Instructions : BFloat16Model {
  static constexpr bool kInAssembly = true;

  template <int N>
  static SASE_INLINE void multiply_add(Vec (&sums)[N], Vec a, const Vec (&b)[N]) {
    SASE_EACH(j) asm("vdpbf16ps %2, %1, %0" : "+v"(sums[j]) : "v"(a), "v"(b[j]));
  }

  static SASE_INLINE Vec narrow(Vec first, Vec second) {
    Vec both;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
    return both;
  }

  static SASE_INLINE Vec narrow_and_interleave(Vec even, Vec odd) {
    const Ints order = lane_numbers() | (lane_numbers() + kLanes) << 16;
    return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)narrow(even, odd));
  }
};

#else
using BFloat16Instructions = BFloat16Model;
#endif

}  // namespace
}  // namespace sase
