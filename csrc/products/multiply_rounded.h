// A whole product from rounded operands, with the floats for whatever rounding left out.
#pragma once

#include "products/multiply.h"
#include "products/pack.h"
#include "products/rounded.h"

namespace sase {
namespace {

// A and B once more, as integers.
struct Integers {
  Product product;  // with kFloat32Product, the rest is not read
  Rounded a, b;
  Index first_line = 0;  // of a: the one that A's first row became
};

// Adds some terms of a block of floats, for one vector of columns.
inline void add_spikes(const Block& floats, Index rows, Index columns, const Spikes& spikes) {
  Vec sums[kRows] = {};
  const Scalars a = floats.a;
  for (int spike = 0; spike < spikes.count; ++spike) {
    const Index k = spikes.terms[spike];
    const Vec b = load(floats.b + k * floats.b_stride);
    SASE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      sums[i] += a.data[least(i, rows - 1) * a.row_stride + k * a.column_stride] * b;
    }
  }
  SASE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    if (i >= rows) return;
    float* c = floats.c + i * floats.c_stride;
    write_lanes<Float32>(c, read_lanes<Float32>(c, 1, columns) + sums[i], columns);
  }
}

// Whether no block is refused and none has spikes, which is the usual case.
inline bool all_rounded(const Integers& integers, Extent extent) {
  bool all = true;
  for (Index block = 0; block < ceil_div(extent.depth, kRoundedDepth); ++block) {
    const Range rows = {integers.first_line, integers.first_line + extent.rows};
    all &= integers.a.coarsest_step(block, rows) != kRefused;
    for (Index j = extent.first_column; j < extent.columns; j += kLanes) {
      all &= integers.b.steps(block)[j] != kRefused && !integers.b.spikes_at(block, j).count;
    }
  }
  return all;
}

// Of B's floats the product reads only spikes and refused blocks. This transposes just those.
inline void transpose_unrounded(Matrix b, Matrix from, Index columns, const Integers& integers) {
  each_block(integers.b.depth, [&](Index block, Index k, Index terms) {
    const bool a_refused = integers.a.coarsest_step(block, {0, integers.a.lines}) == kRefused;
    for (Index j = 0; j < columns; j += kLanes) {
      if (a_refused || integers.b.steps(block)[j] == kRefused) {
        for (Index i = k; i < k + terms; i += kLanes) transpose_square_at(b, from, j, i);
        continue;
      }
      const Spikes spikes = integers.b.spikes_at(block, j);
      for (int spike = 0; spike < spikes.count; ++spike) {
        const Index i = k + spikes.terms[spike];
        store(b.at(i, j), read_lanes<Float32>(from.at(j, i), from.row_stride, kLanes));
      }
    }
  });
}

// One product's operands in both forms, and the ways to do a part of it.
struct RoundedProduct {
  const Matrix c;
  const Keep keep;
  const Scalars a, a_pairs;
  const Matrix b, b_pairs;
  const Integers integers;
  Ahead* const ahead;

  SASE_INLINE void as_integers(const Part& part) const {
    const Range pairs = {part.terms.begin / 2, (part.terms.end + 1) / 2};
    Block block = block_for(part, pairs, c, keep, a_pairs, b_pairs);
    block.a_steps = integers.a.steps(part.block) + integers.first_line + part.rows.begin;
    block.b_steps = integers.b.steps(part.block) + part.columns.begin;
    integers.product.kind == kVnniProduct ? multiply_part<VnniPairs>(block, part, ahead)
                                          : multiply_part<Pairs>(block, part, ahead);
  }

  void with_spikes(Part part) const {
    as_integers(part);
    const Range columns = part.columns;
    for (Index j = columns.begin; j < columns.end; j += kLanes) {
      const Spikes spikes = integers.b.spikes_at(part.block, j);
      if (!spikes.count) continue;
      part.columns = {j, least(j + kLanes, columns.end)};
      add_spikes(block_for(part, part.terms, c, kAdd, a, b), size(part.rows), size(part.columns),
                 spikes);
    }
  }

  // Each run of vectors that are all rounded, or all refused. Returns the multiply-adds refused.
  Index in_runs(Part part) const {
    const float* a_steps = integers.a.steps(part.block) + integers.first_line;
    const float* b_steps = integers.b.steps(part.block);
    bool a_rounded = true;
    for (Index i = part.rows.begin; i < part.rows.end; ++i) a_rounded &= a_steps[i] != kRefused;
    const auto rounded = [&](Index column) { return a_rounded && b_steps[column] != kRefused; };

    Index refused = 0;
    const Range columns = part.columns;
    for (Index j = columns.begin; j < columns.end; j = part.columns.end) {
      Index end = j + kLanes;
      while (end < columns.end && rounded(end) == rounded(j)) end += kLanes;
      part.columns = {j, least(end, columns.end)};
      if (rounded(j)) {
        with_spikes(part);
      } else {
        multiply_part<Floats>(block_for(part, part.terms, c, keep, a, b), part, ahead);
        refused += size(part.rows) * size(part.columns) * size(part.terms);
      }
    }
    return refused;
  }
};

// As the other `multiply`, where `keep` is kOverwrite or kAdd.
inline void multiply(Matrix c, Keep keep, Scalars a, Matrix b, Extent extent, Ahead* ahead,
                     const Integers& integers) {
  if (integers.product.kind == kFloat32Product) return multiply(c, keep, a, b, extent, ahead);
  Scalars a_pairs = integers.a.as_a();
  a_pairs.data += integers.first_line * a_pairs.row_stride;
  const RoundedProduct product = {c, keep, a, a_pairs, b, integers.b.pairs(), integers, ahead};

  const Index terms = block_depth(extent.depth);
  Index refused = 0;
  if (all_rounded(integers, extent)) {
    each_part(extent, terms, terms / 2,
              [&](const Part& part) SASE_INLINED { product.as_integers(part); });
  } else {
    each_part(extent, terms, terms / 2,
              [&](const Part& part) { refused += product.in_runs(part); });
  }

  const Index all = extent.rows * (extent.columns - extent.first_column) * extent.depth;
  __atomic_fetch_add(&integers.product.tally->rounded, all - refused, __ATOMIC_RELAXED);
  __atomic_fetch_add(&integers.product.tally->refused, refused, __ATOMIC_RELAXED);
}

}  // namespace
}  // namespace sase
