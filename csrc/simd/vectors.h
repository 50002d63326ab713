// Vectors of floats, in the vector extensions of GCC and Clang.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <cstring>
#include <utility>

#include "base/index.h"

#define SASE_INLINED __attribute__((always_inline))
#define SASE_INLINE inline SASE_INLINED
#define SASE_UNROLL _Pragma("GCC unroll 16")
#define SASE_EACH(i) SASE_UNROLL for (int i = 0; i < N; ++i)  // of a template's N vectors

namespace sase {
namespace {

constexpr int kLanes = SASE_VECTOR_BYTES / 4;
constexpr float kInfinity = __builtin_inff();

#ifdef __AVX512BW__
constexpr bool kMasks = true;  // a load or a store can take only some lanes
// GCC 12 warns of an uninitialised value inside the intrinsics that take no mask.
constexpr __mmask16 kAllLanes = 0xffff;
#else
constexpr bool kMasks = false;
#endif

using Vec = float __attribute__((vector_size(SASE_VECTOR_BYTES)));
using Ints = std::int32_t __attribute__((vector_size(SASE_VECTOR_BYTES)));
using Bits = std::uint32_t __attribute__((vector_size(SASE_VECTOR_BYTES)));
using EachLane = std::make_integer_sequence<int, kLanes>;

// A number that a generic lambda can use as a template argument.
template <int N>
struct Constant {
  static constexpr int value = N;
};

template <class V = Vec>
SASE_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Unlike memcpy, a store of floats leaves pointers and counters in their registers.
// It has to be a typedef: on a `using` alias Clang ignores the alignment, and the store faults.
typedef float UnalignedVec __attribute__((vector_size(SASE_VECTOR_BYTES), aligned(4)));

SASE_INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

SASE_INLINE Vec splat(float x) { return x - Vec{}; }

// Both return x when it is NaN. Against a constant, GCC would turn the plain form into two steps.
#if defined(__AVX2__) && SASE_VECTOR_BYTES == 32
SASE_INLINE Vec at_most(Vec x, Vec limit) { return _mm256_min_ps(limit, x); }
SASE_INLINE Vec at_least(Vec x, Vec limit) { return _mm256_max_ps(limit, x); }
#elif defined(__AVX512F__)
SASE_INLINE Vec at_most(Vec x, Vec limit) { return _mm512_maskz_min_ps(kAllLanes, limit, x); }
SASE_INLINE Vec at_least(Vec x, Vec limit) { return _mm512_maskz_max_ps(kAllLanes, limit, x); }
#else
SASE_INLINE Vec at_most(Vec x, Vec limit) { return limit < x ? limit : x; }
SASE_INLINE Vec at_least(Vec x, Vec limit) { return limit > x ? limit : x; }
#endif

// Keeps a product out of an FMA. The compiler would fuse it in some loops and not in others, and a
// token's scores would then depend on its layout or on its place in a tile.
SASE_INLINE Vec unfused(Vec product) {
#if defined(__AVX512BW__) || (defined(__AVX2__) && SASE_VECTOR_BYTES == 32)
  asm("" : "+v"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

SASE_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

SASE_INLINE Vec square_root(Vec x) {
#if defined(__AVX2__) && SASE_VECTOR_BYTES == 32
  return _mm256_sqrt_ps(x);
#elif defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(kAllLanes, x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

template <int... I>
SASE_INLINE Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}

SASE_INLINE Ints lane_numbers() { return lane_numbers(EachLane{}); }

// x in the first `count` lanes and `fill` in the others.
SASE_INLINE Vec first_lanes(Vec x, Index count, float fill) {
  return lane_numbers() < static_cast<std::int32_t>(count) ? x : splat(fill);
}

// Lane i is lane Pick::lane(i) of a followed by b.
template <class Pick, int... I>
SASE_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(I)...});
#endif
}

// The even (Odd = 0) or odd runs of Run lanes, from a and b in turn.
template <int Run, int Odd>
struct Runs {
  static constexpr int lane(int i) { return (i & Run ? kLanes : 0) + (i & ~Run) + Odd * Run; }
};

// The low (High = 0) or high half of every four lanes, from a and b in turn.
template <int High>
struct Zip {
  static constexpr int lane(int i) { return i % 2 * kLanes + (i & ~3) + i % 4 / 2 + High * 2; }
};

template <int Run = kLanes / 2, class Combine>
SASE_INLINE float reduce(Vec v, Combine combine) {
  v = combine(v, shuffle<Runs<Run, 1>>(v, v, EachLane{}));
  if constexpr (Run == 1) {
    return v[0];
  } else {
    return reduce<Run / 2>(v, combine);
  }
}

// Lane i of the result combines the lanes of vectors[i]. The vectors are overwritten.
template <int Run = kLanes / 2, class Combine>
SASE_INLINE Vec reduce_each(Vec (&vectors)[kLanes], Combine combine) {
  SASE_UNROLL
  for (int i = 0; i < Run; ++i) {
    const Vec a = vectors[i], b = vectors[i + Run];
    vectors[i] =
        combine(shuffle<Runs<Run, 0>>(a, b, EachLane{}), shuffle<Runs<Run, 1>>(a, b, EachLane{}));
  }
  if constexpr (Run == 1) {
    return vectors[0];
  } else {
    return reduce_each<Run / 2>(vectors, combine);
  }
}

struct Plus {
  SASE_INLINE Vec operator()(Vec a, Vec b) const { return a + b; }
};

struct Larger {
  SASE_INLINE Vec operator()(Vec a, Vec b) const { return at_least(a, b); }
};

SASE_INLINE float sum_lanes(Vec v) { return reduce(v, Plus{}); }
SASE_INLINE float max_lanes(Vec v) { return reduce(v, Larger{}); }

SASE_INLINE bool any_lane(Ints truths) {
#if defined(__AVX2__) && SASE_VECTOR_BYTES == 32
  return _mm256_movemask_ps((Vec)truths);
#elif defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)truths, (__m512i)truths);
#else
  return max_lanes(truths ? splat(1.f) : Vec{}) != 0.f;
#endif
}

// Transposes the grid of 4 by 4 blocks.
template <int Run>
SASE_INLINE void swap_blocks(Vec (&rows)[kLanes]) {
  if constexpr (Run < kLanes) {
    SASE_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & Run) continue;
      const Vec a = rows[i], b = rows[i | Run];
      rows[i] = shuffle<Runs<Run, 0>>(a, b, EachLane{});
      rows[i | Run] = shuffle<Runs<Run, 1>>(a, b, EachLane{});
    }
    swap_blocks<Run * 2>(rows);
  }
}

SASE_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  SASE_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Vec a = shuffle<Zip<0>>(rows[i], rows[i + 2], EachLane{});
    const Vec b = shuffle<Zip<1>>(rows[i], rows[i + 2], EachLane{});
    const Vec c = shuffle<Zip<0>>(rows[i + 1], rows[i + 3], EachLane{});
    const Vec d = shuffle<Zip<1>>(rows[i + 1], rows[i + 3], EachLane{});
    rows[i] = shuffle<Zip<0>>(a, c, EachLane{});
    rows[i + 1] = shuffle<Zip<1>>(a, c, EachLane{});
    rows[i + 2] = shuffle<Zip<0>>(b, d, EachLane{});
    rows[i + 3] = shuffle<Zip<1>>(b, d, EachLane{});
  }
  swap_blocks<4>(rows);
}

}  // namespace
}  // namespace sase
