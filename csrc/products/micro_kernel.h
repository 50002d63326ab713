// The register tile that every product runs on.
#pragma once

#include "products/arithmetic.h"
#include "products/matrix.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

struct Block {
  Scalars a;
  const float* b;
  float* c;
  Index b_stride, c_stride, depth;
  Keep keep;
  Index last_lanes;   // of C's last vector; fewer than kLanes only where stores can be masked
  const char* ahead;  // cache lines to fetch meanwhile, one for every kStepsPerLine steps
  Index lines;
  const float *a_steps, *b_steps;  // of integers: what 1 stands for in each row and column
};

constexpr Index kLineBytes = 64, kStepsPerLine = 4;

// `Dense` says that A's rows and B's panel are contiguous. Steps then need no pointer arithmetic,
// which counts where a core shares its decoder with another thread.
template <class Arithmetic, int Rows, int Vectors, bool Dense = false>
__attribute__((noinline)) void micro_kernel(const Block& block) {
  // One or two rows alone would wait on FMA latency, so their sums are dealt out several ways.
  constexpr int kWays = Rows <= 2 ? 4 / Rows : 1;
  using Lanes = typename Arithmetic::Lanes;
  Lanes sums[kWays][Rows][Vectors] = {};
  const float *a = block.a.data, *b = block.b;
  const Index a_row = block.a.row_stride, a_step = Dense ? 1 : block.a.column_stride;
  const Index b_step = Dense ? kPanel : block.b_stride;

  const auto step = [&](Lanes(&sum)[Rows][Vectors]) SASE_INLINED {
    Lanes row[Vectors];
    SASE_UNROLL
    for (int j = 0; j < Vectors; ++j) row[j] = load<Lanes>(b + j * kLanes);
    SASE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      Arithmetic::multiply_add(sum[i], Arithmetic::broadcast(a + i * a_row), row);
    }
    a += a_step;
    b += b_step;
    if constexpr (Dense)
      asm volatile("" ::: "memory");  // GCC would mix steps, and run out of registers
  };
  // C may be a weight gradient or a large M, far out in the caches.
  SASE_UNROLL
  for (int i = 0; i < Rows; ++i)
    __builtin_prefetch(block.c + i * block.c_stride + Vectors * kLanes - 1, 1);
  Index left = block.depth;
  if constexpr (Rows == kRows) {
    const char *ahead = block.ahead, *const end = ahead + block.lines * kLineBytes;
    for (left -= block.lines * kStepsPerLine; ahead != end; ahead += kLineBytes) {
      __builtin_prefetch(ahead, 0, 2);
      SASE_UNROLL
      for (int k = 0; k < kStepsPerLine; ++k) step(sums[0]);
    }
  }
  if constexpr (Rows == kRows && Arithmetic::kRounded) {  // in the last loop GCC copies the sums
    for (; left >= kStepsPerLine; left -= kStepsPerLine) {
      SASE_UNROLL
      for (int k = 0; k < kStepsPerLine; ++k) step(sums[0]);
    }
  }
  if constexpr (kWays > 1) {
    for (; left >= kWays; left -= kWays) {
      SASE_UNROLL
      for (int way = 0; way < kWays; ++way) step(sums[way]);
    }
  }
#pragma GCC unroll 2
  for (; left > 0; --left) step(sums[0]);

  const Keep keep = block.keep;
  float* c = block.c;
  const float *a_steps = block.a_steps, *b_steps = block.b_steps;
  const Index c_stride = block.c_stride, last_lanes = block.last_lanes;
  SASE_UNROLL
  for (int i = 0; i < Rows; ++i, c += c_stride) {
    SASE_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      Lanes sum = sums[0][i][j];
      SASE_UNROLL
      for (int way = 1; way < kWays; ++way) sum += sums[way][i][j];
      float* to = c + j * kLanes;
      const Index lanes = kMasks && j + 1 == Vectors ? last_lanes : kLanes;
      if constexpr (Arithmetic::kRounded) {
        const Vec kept = keep.weight ? read_lanes<Float32>(to, 1, lanes) : Vec{};
        const Vec scaled = __builtin_convertvector(sum, Vec) * load(b_steps + j * kLanes);
        write_lanes<Float32>(to, unfused(scaled * a_steps[i]) + kept, lanes);
      } else {
        if (keep.weight) sum += keep.weight[i * keep.stride] * read_lanes<Float32>(to, 1, lanes);
        write_lanes<Float32>(to, sum, lanes);
      }
    }
  }
}

template <class Arithmetic, int... I>
SASE_INLINE void run_micro_kernel(const Block& block, Index rows, Index vectors,
                                  std::integer_sequence<int, I...>) {
  static constexpr void (*kTable[])(const Block&) = {
      micro_kernel<Arithmetic, I / kVectors + 1, I % kVectors + 1>...};
  if (rows == kRows && vectors > 1 && block.a.column_stride == 1 && block.b_stride == kPanel) {
    return vectors == kVectors ? micro_kernel<Arithmetic, kRows, kVectors, true>(block)
                               : micro_kernel<Arithmetic, kRows, 2, true>(block);
  }
  kTable[(rows - 1) * kVectors + vectors - 1](block);
}

// One register tile. Without masked stores, a last vector that C only partly has goes through a
// copy.
template <class Arithmetic>
SASE_INLINE void multiply_tile(Block block, Index rows, Index columns) {
  constexpr std::make_integer_sequence<int, kRows * kVectors> kShapes;
  const Index vectors = ceil_div(columns, kLanes);
  block.last_lanes = columns - (vectors - 1) * kLanes;
  if (kMasks || columns % kLanes == 0) {
    return run_micro_kernel<Arithmetic>(block, rows, vectors, kShapes);
  }

  float edge[kRows][kPanel];
  Block whole = block;
  whole.c = edge[0];
  whole.c_stride = kPanel;
  whole.keep = kOverwrite;
  run_micro_kernel<Arithmetic>(whole, rows, vectors, kShapes);
  for (Index i = 0; i < rows; ++i, block.c += block.c_stride) {
    const float* weight = block.keep.weight ? block.keep.weight + i * block.keep.stride : nullptr;
    for (Index j = 0; j < columns; ++j) {
      block.c[j] = weight ? edge[i][j] + *weight * block.c[j] : edge[i][j];
    }
  }
}

// The register tile with no loads: this core's peak, for the profiler.
inline double fma_loop(Index steps) {
  volatile float opaque = 0.5f;
  const Vec factor = splat(opaque);
  Vec sums[kRows * kVectors];
  for (Vec& sum : sums) sum = splat(opaque);
  for (Index i = 0; i < steps; ++i) {
    SASE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SASE_UNROLL
      for (int j = row * kVectors; j < (row + 1) * kVectors; ++j) {
        sums[j] = sums[j] * factor + factor;
      }
    }
  }
  for (const Vec& sum : sums) opaque = sum_lanes(sum);
  return 2.0 * kRows * kPanel * static_cast<double>(steps);
}

}  // namespace
}  // namespace sase
