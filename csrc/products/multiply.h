// A whole product, cut into blocks that stay in the caches.
#pragma once

#include "products/micro_kernel.h"

namespace sase {
namespace {

// Sums run over at most this many terms in a register, which bounds rounding error. A tile of
// tokens that deep stays in L2, which is larger where there is AVX-512.
constexpr Index kDepth = kLanes == 16 ? 1024 : 320;
constexpr Index kCachedFloats = 40 * 1024;  // the block of B that is to stay in L2

struct Extent {
  Index rows, columns, depth;
  Index first_column = 0;  // a multiple of kLanes; columns before it are left alone
};

// What one register tile does of a product.
struct Part {
  Range rows, columns, terms;
  Index block;  // counted along the depth
};

// Gives the block as much of what lies ahead as it has steps for.
SASE_INLINE void take_lines(Block& block, Ahead* ahead) {
  if (!ahead || ahead->next == ahead->last) return;
  Bytes& bytes = *ahead->next;
  const Index all = ceil_div(bytes.end - bytes.begin, kLineBytes);
  block.ahead = bytes.begin;
  block.lines = least(block.depth / kStepsPerLine, all);
  if (block.lines == all) {
    ++ahead->next;
  } else {
    bytes.begin += block.lines * kLineBytes;
  }
}

// A block of the depth has `terms`, for which a column of B takes `floats`.
template <class Body>
SASE_INLINE void each_part(Extent size, Index terms, Index floats, Body body) {
  const Index width =
      floats * kTile > kCachedFloats ? kTile : kCachedFloats / floats / kPanel * kPanel;
  for (Index left = size.first_column; left < size.columns; left += width) {
    const Index right = least(left + width, size.columns);
    for (Index k = 0, block = 0; k < size.depth; k += terms, ++block) {
      for (Index i = 0; i < size.rows; i += kRows) {
        const Range rows = {i, least(i + kRows, size.rows)};
        for (Index j = left; j < right;) {
          const Index end = least(round_up(j + 1, kPanel), right);
          body(Part{rows, {j, end}, {k, least(k + terms, size.depth)}, block});
          j = end;
        }
      }
    }
  }
}

// `steps` is the part's range of the operands' depth, which for integers counts pairs.
SASE_INLINE Block block_for(const Part& part, Range steps, Matrix c, Keep keep, Scalars a,
                            Matrix b) {
  const Index i = part.rows.begin, j = part.columns.begin;
  if (keep.weight) keep.weight += i * keep.stride;
  Block block{};
  block.a = {a.data + i * a.row_stride + steps.begin * a.column_stride, a.row_stride,
             a.column_stride};
  block.b = b.at(steps.begin, j);
  block.c = c.at(i, j);
  block.b_stride = b.row_stride;
  block.c_stride = c.row_stride;
  block.depth = size(steps);
  block.keep = part.block ? kAdd : keep;
  return block;
}

template <class Arithmetic>
SASE_INLINE void multiply_part(Block block, const Part& part, Ahead* ahead) {
  take_lines(block, ahead);
  multiply_tile<Arithmetic>(block, size(part.rows), size(part.columns));
}

// C [rows, columns] = keep C + A [rows, depth] B [depth, columns]. B is read in whole vectors.
inline void multiply(Matrix c, Keep keep, Scalars a, Matrix b, Extent extent,
                     Ahead* ahead = nullptr) {
  const Index terms = ceil_div(extent.depth, ceil_div(extent.depth, kDepth));
  each_part(extent, terms, terms, [&](const Part& part) SASE_INLINED {
    multiply_part<Floats>(block_for(part, part.terms, c, keep, a, b), part, ahead);
  });
}

}  // namespace
}  // namespace sase
