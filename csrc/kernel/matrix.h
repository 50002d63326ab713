// The register-tiled product that every stage runs on, and the layouts that it reads.
#pragma once

#include "simd.h"

namespace sase {
namespace {

// The register tile is kRows by kVectors accumulators. It leaves room for one row of B and a
// broadcast, and has more than the 8 to 10 independent sums that hide the latency of two FMA units.
#if SASE_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRows = 8, kVectors = 3;  // 24 + 3 + 1 of 32 registers
#else
constexpr int kRows = 6, kVectors = 2;  // 12 + 2 + 1 of 16 registers
#endif
constexpr Index kPanel = kVectors * kLanes;
static_assert(kPanelMultiple % kPanel == 0 && kTile % kPanel == 0 && kGroup % kLanes == 0);

// Sums run over at most this many terms in a register, which bounds rounding error and keeps a
// strip of A in L1.
constexpr Index kDepth = 320;
constexpr Index kCachedFloats = 40 * 1024;  // the block of B that is to stay in L2

// A matrix whose columns lie along the vector lanes, cut into panels of kPanel columns.
struct Matrix {
  float* data;
  Index row_stride, panel_stride;

  float* at(Index row, Index column) const {
    const auto j = static_cast<std::uint64_t>(column);
    return data + row * row_stride + Index(j / kPanel) * panel_stride + Index(j % kPanel);
  }
  Matrix from_row(Index row) const { return {data + row * row_stride, row_stride, panel_stride}; }
};

inline Matrix row_major(float* data, Index stride = kRowStride) { return {data, stride, kPanel}; }

// Each panel is contiguous. The spare row keeps panels from sharing cache sets.
inline Matrix panels(float* data, Index rows) {
  return {data, kPanel, (round_up(rows, kGroup) + 1) * kPanel};
}

// A matrix read one element at a time, so that weights are used where they lie.
struct Scalars {
  const float* data;
  Index row_stride, column_stride;
};

// C becomes weight[row] C + A B. With no weights, C is not read.
struct Keep {
  const float* weight;
  Index stride;
};

constexpr float kOne = 1.f;
constexpr Keep kOverwrite = {nullptr, 0}, kAdd = {&kOne, 0};

struct Block {
  Scalars a;
  const float* b;
  float* c;
  Index b_stride, c_stride, depth;
  Keep keep;
};

template <int Rows, int Vectors>
void micro_kernel(const Block& block) {
  // One or two rows alone would wait on FMA latency, so their sums are dealt out several ways.
  constexpr int kWays = Rows <= 2 ? 4 / Rows : 1;
  Vec sums[kWays][Rows][Vectors] = {};
  const float *a = block.a.data, *b = block.b;
  const Index a_row = block.a.row_stride, a_step = block.a.column_stride, b_step = block.b_stride;

  const auto step = [&](Vec(&sum)[Rows][Vectors]) SASE_INLINED {
    Vec row[Vectors];
    SASE_UNROLL
    for (int j = 0; j < Vectors; ++j) row[j] = load(b + j * kLanes);
    SASE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec scalar = splat(a[i * a_row]);
      SASE_UNROLL
      for (int j = 0; j < Vectors; ++j) sum[i][j] += scalar * row[j];
    }
    a += a_step;
    b += b_step;
  };
  // C may be a weight gradient or a large M, far out in the caches.
  SASE_UNROLL
  for (int i = 0; i < Rows; ++i)
    __builtin_prefetch(block.c + i * block.c_stride + Vectors * kLanes - 1, 1);
  Index left = block.depth;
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
  const Index c_stride = block.c_stride;
  SASE_UNROLL
  for (int i = 0; i < Rows; ++i, c += c_stride) {
    SASE_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      Vec sum = sums[0][i][j];
      SASE_UNROLL
      for (int way = 1; way < kWays; ++way) sum += sums[way][i][j];
      if (keep.weight) sum += keep.weight[i * keep.stride] * load(c + j * kLanes);
      store(c + j * kLanes, sum);
    }
  }
}

template <int... I>
SASE_INLINE void run_micro_kernel(const Block& block, Index rows, Index vectors,
                                  std::integer_sequence<int, I...>) {
  static constexpr void (*kTable[])(const Block&) = {
      micro_kernel<I / kVectors + 1, I % kVectors + 1>...};
  kTable[(rows - 1) * kVectors + vectors - 1](block);
}

// One register tile. A last vector that C only partly has goes through a copy.
SASE_INLINE void multiply_tile(Block block, Index rows, Index columns) {
  constexpr std::make_integer_sequence<int, kRows * kVectors> kShapes;
  const Index vectors = ceil_div(columns, kLanes);
  if (columns % kLanes == 0) return run_micro_kernel(block, rows, vectors, kShapes);

  float edge[kRows][kPanel];
  const Block whole = {block.a, block.b, edge[0], block.b_stride, kPanel, block.depth, kOverwrite};
  run_micro_kernel(whole, rows, vectors, kShapes);
  for (Index i = 0; i < rows; ++i, block.c += block.c_stride) {
    const float* weight = block.keep.weight ? block.keep.weight + i * block.keep.stride : nullptr;
    for (Index j = 0; j < columns; ++j) {
      block.c[j] = weight ? edge[i][j] + *weight * block.c[j] : edge[i][j];
    }
  }
}

struct Extent {
  Index rows, columns, depth;
  Index first_column = 0;  // a multiple of kLanes; columns before it are left alone
};

// C [rows, columns] = keep C + A [rows, depth] B [depth, columns]. B is read in whole vectors.
inline void multiply(Matrix c, Keep keep, Scalars a, Matrix b, Extent size) {
  const Index depth = ceil_div(size.depth, ceil_div(size.depth, kDepth));
  const Index width = kCachedFloats / depth / kPanel * kPanel;
  for (Index left = size.first_column; left < size.columns; left += width) {
    const Index right = least(left + width, size.columns);
    for (Index k = 0; k < size.depth; k += depth) {
      Block block = {a,
                     nullptr,
                     nullptr,
                     b.row_stride,
                     c.row_stride,
                     least(depth, size.depth - k),
                     k ? kAdd : keep};
      for (Index i = 0; i < size.rows; i += kRows) {
        block.a.data = a.data + i * a.row_stride + k * a.column_stride;
        if (k == 0 && keep.weight) block.keep.weight = keep.weight + i * keep.stride;
        for (Index j = left; j < right;) {
          const Index end = least(round_up(j + 1, kPanel), right);
          block.b = b.at(k, j);
          block.c = c.at(i, j);
          multiply_tile(block, least(kRows, size.rows - i), end - j);
          j = end;
        }
      }
    }
  }
}

// Both matrices have room for whole squares of kLanes by kLanes.
inline void transpose(Matrix to, Matrix from, Index rows, Index columns) {
  for (Index j = 0; j < columns; j += kLanes) {
    for (Index i = 0; i < rows; i += kLanes) {
      const float* source = from.at(i, j);
      float* target = to.at(j, i);
      Vec square[kLanes];
      SASE_UNROLL
      for (int k = 0; k < kLanes; ++k) square[k] = load(source + k * from.row_stride);
      transpose_square(square);
      SASE_UNROLL
      for (int k = 0; k < kLanes; ++k) store(target + k * to.row_stride, square[k]);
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
