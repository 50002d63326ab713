// A whole product from rounded operands, with the floats for whatever rounding left out.
#pragma once

#include "products/multiply.h"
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

// As the other `multiply`, where `keep` is kOverwrite or kAdd.
inline void multiply(Matrix c, Keep keep, Scalars a, Matrix b, Extent extent, Ahead* ahead,
                     const Integers& integers) {
  const Product product = integers.product;
  if (product.kind == kFloat32Product) return multiply(c, keep, a, b, extent, ahead);
  Scalars a_pairs = integers.a.as_a();
  a_pairs.data += integers.first_line * a_pairs.row_stride;
  const Matrix b_pairs = integers.b.pairs();
  Tally tally = {};

  const auto as_floats = [&](const Part& part) {
    multiply_part<Floats>(block_for(part, part.terms, c, keep, a, b), part, ahead);
    tally.refused += size(part.rows) * size(part.columns) * size(part.terms);
  };
  const auto as_integers = [&](Part part, const float* a_steps, const float* b_steps) {
    const Range columns = part.columns, pairs = {part.terms.begin / 2, (part.terms.end + 1) / 2};
    Block block = block_for(part, pairs, c, keep, a_pairs, b_pairs);
    block.a_steps = a_steps;
    block.b_steps = b_steps + columns.begin;
    product.kind == kVnniProduct ? multiply_part<VnniPairs>(block, part, ahead)
                                 : multiply_part<Pairs>(block, part, ahead);
    tally.rounded += size(part.rows) * size(columns) * size(part.terms);

    for (Index j = columns.begin; j < columns.end; j += kLanes) {
      const Spikes spikes = load<Spikes>(integers.b.spikes(part.block) + j);
      if (!spikes.count) continue;
      part.columns = {j, least(j + kLanes, columns.end)};
      add_spikes(block_for(part, part.terms, c, kAdd, a, b), size(part.rows), size(part.columns),
                 spikes);
    }
  };

  const Index terms = block_depth(extent.depth);
  each_part(extent, terms, terms / 2, [&](Part part) SASE_INLINED {
    const float* a_steps = integers.a.steps(part.block) + integers.first_line + part.rows.begin;
    const float* b_steps = integers.b.steps(part.block);
    bool a_rounded = true;
    for (Index i = 0; i < size(part.rows); ++i) a_rounded &= a_steps[i] != kRefused;
    const auto rounded = [&](Index column) { return a_rounded && b_steps[column] != kRefused; };

    // Each run of vectors that are all rounded, or all refused.
    const Range columns = part.columns;
    for (Index j = columns.begin; j < columns.end; j = part.columns.end) {
      Index end = j + kLanes;
      while (end < columns.end && rounded(end) == rounded(j)) end += kLanes;
      part.columns = {j, least(end, columns.end)};
      rounded(j) ? as_integers(part, a_steps, b_steps) : as_floats(part);
    }
  });
  __atomic_fetch_add(&product.tally->rounded, tally.rounded, __ATOMIC_RELAXED);
  __atomic_fetch_add(&product.tally->refused, tally.refused, __ATOMIC_RELAXED);
}

}  // namespace
}  // namespace sase
