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

static constexpr Index prepared_a_floats(Index m, Index k) { return int16_matrix_floats(m, k); }

// Multiply-adds of int16 products: those done on integers, and those that fell back to float32.
struct Int16Counts {
  Index quantized, float32;
};

// For the whole process, for the profiler and the tests. Read and written atomically.
inline Int16Counts int16_counts;

}  // namespace sase
