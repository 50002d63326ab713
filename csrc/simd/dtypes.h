// Widening the stored element types to float32, and rounding back to nearest even.
#pragma once

#include "base/dtype.h"
#include "simd/vectors.h"

namespace sase {
namespace {

using Shorts = std::uint16_t __attribute__((vector_size(SASE_VECTOR_BYTES / 2)));

// Given __builtin_convertvector, GCC would do each half of the vector apart.
SASE_INLINE Bits zero_extend(Shorts x) {
#if defined(__AVX2__) && SASE_VECTOR_BYTES == 32
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#elif defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(kAllLanes, (__m256i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

struct Float32 {
  using Element = float;
  using Packed = Vec;
  static SASE_INLINE Vec widen(Vec x) { return x; }
  static SASE_INLINE Vec narrow(Vec x) { return x; }
};

struct BFloat16 {
  using Element = std::uint16_t;
  using Packed = Shorts;
  static SASE_INLINE Vec widen(Shorts x) { return (Vec)(zero_extend(x) << 16); }
  static SASE_INLINE Shorts narrow(Vec x) {
    return __builtin_convertvector((Bits)round(x) >> 16, Shorts);
  }
  // To the nearest that it holds, as a float.
  static SASE_INLINE Vec round(Vec x) {
    const Bits bits = (Bits)x, rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u;
    return (Vec)(x == x ? rounded : Bits{} + 0x7fc00000u);
  }
};

#ifdef __AVX512BW__
// BFloat16 with one instruction for its rounding, on a CPU with AVX512-BF16.
struct NativeBFloat16 : BFloat16 {
  static SASE_INLINE Shorts narrow(Vec x) {
    Shorts rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
    return rounded;
  }
};
#else
using NativeBFloat16 = BFloat16;
#endif

struct Float16 {
  using Element = std::uint16_t;
  using Packed = Shorts;
#if defined(__F16C__) && SASE_VECTOR_BYTES == 32
  static SASE_INLINE Vec widen(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
  static SASE_INLINE Shorts narrow(Vec x) { return (Shorts)_mm256_cvtps_ph(x, 0); }
#elif defined(__AVX512F__)
  static SASE_INLINE Vec widen(Shorts x) { return _mm512_maskz_cvtph_ps(kAllLanes, (__m256i)x); }
  static SASE_INLINE Shorts narrow(Vec x) { return (Shorts)_mm512_maskz_cvtps_ph(kAllLanes, x, 0); }
#else
  static constexpr std::uint32_t kRebias = (127u - 15u) << 23;

  static SASE_INLINE Vec widen(Shorts x) {
    const Bits bits = __builtin_convertvector(x, Bits);
    const Bits size = bits & 0x7fffu;
    const Bits normal = (size << 13) + kRebias;
    const Bits tiny = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
    const Bits wide = size < 0x400u ? tiny : size < 0x7c00u ? normal : normal + kRebias;
    return (Vec)(wide | (bits ^ size) << 16);
  }

  static SASE_INLINE Shorts narrow(Vec x) {
    const Bits size = (Bits)x & 0x7fffffffu;
    const Vec magnitude = (Vec)size;
    const Bits normal = (size - kRebias + 0xfffu + (size >> 13 & 1u)) >> 13;
    // Floats just above 0.5 are 2^-24 apart, as float16's denormals are.
    const Bits tiny = (Bits)(magnitude + 0.5f) - 0x3f000000u;
    const Bits huge = x == x ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
    const Bits half = magnitude < 0x1p-14f ? tiny : magnitude < 65536.f ? normal : huge;
    return __builtin_convertvector(half | ((Bits)x ^ size) >> 16, Shorts);
  }
#endif
};

// Floats that are read as if they had been cast to a 16-bit type.
template <class Type>
struct CastTo : Float32 {
  static SASE_INLINE Vec widen(Vec x) { return Type::widen(Type::narrow(x)); }
};

template <class Body>
SASE_INLINE void with_dtype(Dtype dtype, Body body) {
  if (dtype == kFloat32) return body(Float32{});
  if (dtype == kBFloat16) return body(BFloat16{});
  body(Float16{});
}

// The first `count` elements, which is at most kLanes, and no byte beyond them.
#ifdef __AVX512BW__
SASE_INLINE __mmask16 first(Index count) { return static_cast<__mmask16>((1u << count) - 1); }
SASE_INLINE Vec load_some(const float* from, Index count) {
  return _mm512_maskz_loadu_ps(first(count), from);
}
SASE_INLINE Shorts load_some(const std::uint16_t* from, Index count) {
  return (Shorts)_mm256_maskz_loadu_epi16(first(count), from);
}
SASE_INLINE void store_some(float* to, Vec x, Index count) {
  _mm512_mask_storeu_ps(to, first(count), x);
}
SASE_INLINE void store_some(std::uint16_t* to, Shorts x, Index count) {
  _mm256_mask_storeu_epi16(to, first(count), (__m256i)x);
}

// Elements from `from` on into some lanes. The others keep their values.
SASE_INLINE __mmask16 mask_of(Range lanes) { return first(lanes.end) & ~first(lanes.begin); }
SASE_INLINE void load_into(Vec& x, Range lanes, const float* from) {
  x = _mm512_mask_loadu_ps(x, mask_of(lanes), from - lanes.begin);
}
SASE_INLINE void load_into(Shorts& x, Range lanes, const std::uint16_t* from) {
  x = (Shorts)_mm256_mask_loadu_epi16((__m256i)x, mask_of(lanes), from - lanes.begin);
}
#else
template <class Element, class Packed>
SASE_INLINE void load_into(Packed& x, Range lanes, const Element* from) {
  SASE_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i >= lanes.begin && i < lanes.end) x[i] = from[i - lanes.begin];
  }
}

#if defined(__AVX2__) && SASE_VECTOR_BYTES == 32
SASE_INLINE void load_into(Vec& x, Range lanes, const float* from) {
  const Ints mask = (lane_numbers() >= static_cast<std::int32_t>(lanes.begin)) &
                    (lane_numbers() < static_cast<std::int32_t>(lanes.end));
  x = _mm256_blendv_ps(x, _mm256_maskload_ps(from - lanes.begin, (__m256i)mask), (Vec)mask);
}
#endif

// A store for each bit of `count`, which is below kLanes. AVX2's masked store is slow on Zen.
template <class Element, class Packed>
SASE_INLINE void store_some(Element* to, Packed x, Index count) {
  const char* from = reinterpret_cast<const char*>(&x);
  SASE_UNROLL
  for (int bit = kLanes / 2; bit > 0; bit /= 2) {
    if (!(count & bit)) continue;
    std::memcpy(to, from, bit * sizeof *to);
    to += bit;
    from += bit * sizeof *to;
  }
}
#endif

SASE_INLINE void store(std::uint16_t* to, Shorts x) { std::memcpy(to, &x, sizeof x); }

// `count` elements that lie `stride` apart; the other lanes are zero.
template <class Type>
SASE_INLINE Vec read_lanes(const typename Type::Element* from, Index stride, Index count) {
  if (stride == 1 && count >= kLanes) return Type::widen(load<typename Type::Packed>(from));
#ifdef __AVX512BW__
  if (stride == 1) return Type::widen(load_some(from, count));
#elif defined(__AVX2__) && SASE_VECTOR_BYTES == 32
  if constexpr (sizeof *from == 4) {
    const Ints mask = lane_numbers() < static_cast<std::int32_t>(count);
    if (stride == 1) return Type::widen(_mm256_maskload_ps(from, (__m256i)mask));
  }
#endif
  typename Type::Element lanes[kLanes] = {};
  for (Index i = 0; i < min(count, kLanes); ++i) lanes[i] = from[i * stride];
  return Type::widen(load<typename Type::Packed>(lanes));
}

template <class Type>
SASE_INLINE void write_lanes(typename Type::Element* to, Vec x, Index count) {
  const typename Type::Packed packed = Type::narrow(x);
  if (count >= kLanes) {
    store(to, packed);
  } else {
    store_some(to, packed, count);
  }
}

// A byte for each of up to kLanes truths.
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

SASE_INLINE void write_flags(std::uint8_t* to, Ints truths, Index count) {
  const Bytes flags = __builtin_convertvector(truths, Bytes);
#ifdef __AVX512BW__
  if (count < kLanes) return _mm_mask_storeu_epi8(to, first(count), (__m128i)flags);
#endif
  count >= kLanes ? std::memcpy(to, &flags, kLanes) : std::memcpy(to, &flags, count);
}

SASE_INLINE Ints read_flags(const std::uint8_t* from, Index count) {
#ifdef __AVX512BW__
  const auto flags = (Bytes)_mm_maskz_loadu_epi8(first(min(count, kLanes)), from);
  return (Ints)_mm512_maskz_cvtepi8_epi32(kAllLanes, (__m128i)flags) != 0;
#else
  Bytes flags = {};
  count >= kLanes ? std::memcpy(&flags, from, kLanes) : std::memcpy(&flags, from, count);
  return __builtin_convertvector(flags, Ints) != 0;
#endif
}

// `count` elements, of which either side's are floats.
inline void convert(TypedPointer to, TypedPointer from, Index count) {
  const bool widens = to.dtype == kFloat32;
  with_dtype(widens ? from.dtype : to.dtype, [&](auto type) {
    using Type = decltype(type);
    auto* elements = static_cast<typename Type::Element*>(widens ? from.data : to.data);
    auto* floats = static_cast<float*>(widens ? to.data : from.data);
    for (Index i = 0; i < count; i += kLanes) {
      if (widens) {
        write_lanes<Float32>(floats + i, read_lanes<Type>(elements + i, 1, count - i), count - i);
      } else {
        write_lanes<Type>(elements + i, read_lanes<Float32>(floats + i, 1, count - i), count - i);
      }
    }
  });
}

}  // namespace
}  // namespace sase
