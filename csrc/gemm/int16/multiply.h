// The GEMM on int16 operands, with the floats for whatever quantising left out.
#pragma once

#include "gemm/float32.h"
#include "gemm/int16/dot.h"
#include "gemm/int16/layout.h"
#include "gemm/transpose.h"

namespace sase {
namespace {

// A and B once more, as integers.
struct Int16Operands {
  Int16Matrix a, b;
  Index first_line = 0;  // of a: the one that A's first row became
};

// Adds some terms of a block of floats, for one vector of columns.
inline void add_outliers(const MicroKernelArgs& floats, Index rows, Index columns,
                         const Outliers& outliers) {
  Vec sums[kMr] = {};
  const StridedView a = floats.a;
  for (int outlier = 0; outlier < outliers.count; ++outlier) {
    const Index k = outliers.terms[outlier];
    const Vec b = load(floats.b + k * floats.b_stride);
    SASE_UNROLL
    for (int i = 0; i < kMr; ++i) {
      sums[i] += a.data[min(i, rows - 1) * a.row_stride + k * a.column_stride] * b;
    }
  }
  SASE_UNROLL
  for (int i = 0; i < kMr; ++i) {
    if (i >= rows) return;
    float* c = floats.c + i * floats.c_stride;
    write_lanes<Float32>(c, read_lanes<Float32>(c, 1, columns) + sums[i], columns);
  }
}

// Whether no block falls back to float32 and none has outliers, which is the usual case.
inline bool all_quantized(const Int16Operands& operands, GemmSize size) {
  bool all = true;
  for (Index block = 0; block < ceil_div(size.k, kInt16BlockDepth); ++block) {
    const Range rows = {operands.first_line, operands.first_line + size.m};
    all &= operands.a.max_scale(block, rows) != kNotQuantized;
    for (Index j = size.first_column; j < size.n; j += kLanes) {
      all &=
          operands.b.scales(block)[j] != kNotQuantized && !operands.b.outliers_at(block, j).count;
    }
  }
  return all;
}

// Of B's floats the product reads only outliers and blocks that fall back. This transposes those.
inline void transpose_unquantized(Matrix b, Matrix from, Index columns,
                                  const Int16Operands& operands) {
  each_block(operands.b.depth, [&](Index block, Index k, Index terms) {
    const bool a_in_float32 = operands.a.max_scale(block, {0, operands.a.lines}) == kNotQuantized;
    for (Index j = 0; j < columns; j += kLanes) {
      if (a_in_float32 || operands.b.scales(block)[j] == kNotQuantized) {
        for (Index i = k; i < k + terms; i += kLanes) transpose_square_at(b, from, j, i);
        continue;
      }
      const Outliers outliers = operands.b.outliers_at(block, j);
      for (int outlier = 0; outlier < outliers.count; ++outlier) {
        const Index i = k + outliers.terms[outlier];
        store(b.at(i, j), read_lanes<Float32>(from.at(j, i), from.row_stride, kLanes));
      }
    }
  });
}

// One product's operands in both forms, and the ways to do one of its tiles.
struct Int16Product {
  const Matrix c;
  const Beta beta;
  const StridedView a, a_pairs;
  const Matrix b, b_pairs;
  const Int16Operands operands;
  const Arithmetic arithmetic;
  Prefetch* const prefetch;

  SASE_INLINE void as_integers(const TileRange& tile) const {
    const Range pairs = {tile.depth.begin / 2, (tile.depth.end + 1) / 2};
    MicroKernelArgs args = args_for(tile, pairs, c, beta, a_pairs, b_pairs);
    args.a_scales = operands.a.scales(tile.block) + operands.first_line + tile.rows.begin;
    args.b_scales = operands.b.scales(tile.block) + tile.columns.begin;
    arithmetic == kInt16Vnni ? run_tile<VnniDot>(args, tile, prefetch)
                             : run_tile<Int16Dot>(args, tile, prefetch);
  }

  void with_outliers(TileRange tile) const {
    as_integers(tile);
    const Range columns = tile.columns;
    for (Index j = columns.begin; j < columns.end; j += kLanes) {
      const Outliers outliers = operands.b.outliers_at(tile.block, j);
      if (!outliers.count) continue;
      tile.columns = {j, min(j + kLanes, columns.end)};
      add_outliers(args_for(tile, tile.depth, c, kAccumulate, a, b), size(tile.rows),
                   size(tile.columns), outliers);
    }
  }

  // Takes each run of vectors that are all quantised, or all not. Returns the multiply-adds that
  // fell back to float32.
  Index in_runs(TileRange tile) const {
    const float* a_scales = operands.a.scales(tile.block) + operands.first_line;
    const float* b_scales = operands.b.scales(tile.block);
    bool a_quantized = true;
    for (Index i = tile.rows.begin; i < tile.rows.end; ++i) {
      a_quantized &= a_scales[i] != kNotQuantized;
    }
    const auto quantized = [&](Index j) { return a_quantized && b_scales[j] != kNotQuantized; };

    Index in_float32 = 0;
    const Range columns = tile.columns;
    for (Index j = columns.begin; j < columns.end; j = tile.columns.end) {
      Index end = j + kLanes;
      while (end < columns.end && quantized(end) == quantized(j)) end += kLanes;
      tile.columns = {j, min(end, columns.end)};
      if (quantized(j)) {
        with_outliers(tile);
      } else {
        MicroKernelArgs args = args_for(tile, tile.depth, c, beta, a, b);
        run_tile<Float32Dot>(args, tile, prefetch);
        in_float32 += size(tile.rows) * size(tile.columns) * size(tile.depth);
      }
    }
    return in_float32;
  }
};

template <class Epilogue>
void int16_gemm(Arithmetic arithmetic, Matrix c, Beta beta, StridedView a, Matrix b,
                const Int16Operands& operands, GemmSize size, Prefetch* prefetch,
                const Epilogue& epilogue) {
  SASE_CHECK(!beta.values || beta.values == kAccumulate.values);
  SASE_CHECK(operands.a.depth == size.k && operands.b.depth == size.k);
  SASE_CHECK(operands.first_line + size.m <= operands.a.lines);
  const StridedView a_pairs = operands.a.as_a().from(operands.first_line, 0);
  const Int16Product product = {c,        beta,       a,       a_pairs, b, operands.b.pairs(),
                                operands, arithmetic, prefetch};
  const auto finish = [&](const TileRange& tile) SASE_INLINED {
    if (kHasEpilogue<Epilogue> && tile.depth.end == size.k) {
      apply_epilogue(c, tile.rows, tile.columns, epilogue);
    }
  };

  const Index kc = block_depth(size.k);
  Index in_float32 = 0;
  if (all_quantized(operands, size)) {
    each_tile(size, kc, kc / 2, [&](const TileRange& tile) SASE_INLINED {
      product.as_integers(tile);
      finish(tile);
    });
  } else {
    each_tile(size, kc, kc / 2, [&](const TileRange& tile) {
      in_float32 += product.in_runs(tile);
      finish(tile);
    });
  }

  const Index all = size.m * (size.n - size.first_column) * size.k;
  __atomic_fetch_add(&int16_counts.quantized, all - in_float32, __ATOMIC_RELAXED);
  __atomic_fetch_add(&int16_counts.float32, in_float32, __ATOMIC_RELAXED);
}

}  // namespace
}  // namespace sase
