// What a driver needs to know of the GEMM to choose an arithmetic and to size buffers. It holds for
// every instruction set.
#pragma once

#include "base/dtype.h"

namespace sase {

constexpr Index kMaxLanes = 16;    // floats in the widest vector
constexpr Index kNrMultiple = 48;  // divisible by the width of every register tile
constexpr Index kMrMultiple = 24;  // and by its height

// How the micro-kernel multiplies.
enum Arithmetic : Index {
  kFloat32Fma,
  kInt16Madd,      // vpmaddwd and vpaddd
  kInt16Vnni,      // vpdpwssd
  kBFloat16Dot,    // vdpbf16ps
  kBFloat16Model,  // the same in plain C++, so that any CPU can test that path
};

static constexpr bool is_bfloat16(Arithmetic arithmetic) {
  return arithmetic == kBFloat16Dot || arithmetic == kBFloat16Model;
}

static constexpr bool is_int16(Arithmetic arithmetic) {
  return arithmetic == kInt16Madd || arithmetic == kInt16Vnni;
}

// The fastest arithmetic that a CPU has at each accuracy.
struct FastestArithmetic {
  Arithmetic tf32, bfloat16;
};

constexpr Index kGemmScratchFloats = 150 * 1024;  // for blocks of A and of B that are converted

// An odd number of cache lines, so that rows fall into different sets.
static constexpr Index padded_stride(Index words) {
  return (ceil_div(words, kMaxLanes) | 1) * kMaxLanes;
}

// Floats that a matrix in panels takes. See `panels`.
static constexpr Index panel_floats(Index rows, Index columns) {
  return (round_up(rows, kMaxLanes) + 1) * round_up(columns, kNrMultiple);
}

constexpr Index kInt16BlockDepth = 512;  // integers that share a scale; the error grows as its root

// Floats that an Int16Matrix takes, with its scales and outliers, in any layout.
static constexpr Index int16_matrix_floats(Index lines, Index depth) {
  const Index pairs = depth / 2 + 2 * kMaxLanes, blocks = ceil_div(depth, kInt16BlockDepth);
  return (round_up(lines, kNrMultiple) + kMaxLanes) * (pairs + 2 * blocks);
}

// Factors along a product's depth, for one operand and for the other. See int16/quantize.h.
struct Equilibration {
  float *norms, *inverses;
};

// A B [k, n] in the form that an arithmetic reads. See prepared.h.
struct PackedB {
  Arithmetic arithmetic;
  Index k, n;
  float* words;           // panel_floats(k, n)
  float* int16;           // int16_matrix_floats(n, k), for those arithmetics
  Equilibration factors;  // k of each, likewise
};

static constexpr Index packed_b_floats(Arithmetic arithmetic, Index k, Index n) {
  const Index integers = round_up(int16_matrix_floats(n, k), kMaxLanes) + 2 * k;
  return panel_floats(k, n) + (is_int16(arithmetic) ? integers : 0);
}

// In memory of that size.
static constexpr PackedB packed_b_in(float* memory, Arithmetic arithmetic, Index k, Index n) {
  if (!is_int16(arithmetic)) return {arithmetic, k, n, memory, nullptr, {}};
  float* const norms = memory + packed_b_floats(arithmetic, k, n) - 2 * k;
  return {arithmetic, k, n, memory, memory + panel_floats(k, n), {norms, norms + k}};
}

// What a call allows. The last two are for tests, and take that arithmetic however slow it is.
struct Precision {
  bool bfloat16, tf32, always_bfloat16, always_int16;
};

template <class Settings>
static constexpr Precision precision_of(const Settings& s) {
  return {s.bfloat16, s.tf32, s.always_bfloat16, s.always_int16};
}

// For the products of m rows in all with a PackedB [k, n].
static constexpr Arithmetic choose_arithmetic(FastestArithmetic fastest, Precision allowed, Index m,
                                              Index k, Index n) {
  if (allowed.bfloat16 && is_bfloat16(fastest.bfloat16)) return fastest.bfloat16;
  if (allowed.bfloat16 && allowed.always_bfloat16) return kBFloat16Model;
  // The multiply-adds that repay quantising a number of B, and one of A. Thrice that without VNNI.
  const Index quantizing = k * (192 * n + 80 * m) * (fastest.tf32 == kInt16Vnni ? 1 : 3);
  const bool repays = fastest.tf32 != kFloat32Fma && m * k * n > quantizing;
  if (!allowed.tf32 || !(repays || allowed.always_int16)) return kFloat32Fma;
  return fastest.tf32 == kInt16Vnni ? kInt16Vnni : kInt16Madd;
}

static constexpr Index prepared_a_floats(Index m, Index k) { return int16_matrix_floats(m, k); }

// Multiply-adds of int16 products: those done on integers, and those that fell back to float32.
struct Int16Counts {
  Index quantized, float32;
};

// For the whole process, for the profiler and the tests. Read and written atomically.
inline Int16Counts int16_counts;

}  // namespace sase
