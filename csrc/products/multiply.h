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

// Gives the block as much of what lies ahead as it has steps for.
SASE_INLINE void take_lines(Block& block, Ahead& ahead) {
  block.lines = 0;
  if (ahead.next == ahead.last) return;
  Bytes& bytes = *ahead.next;
  const Index all = ceil_div(bytes.end - bytes.begin, kLineBytes);
  block.ahead = bytes.begin;
  block.lines = least(block.depth / kStepsPerLine, all);
  if (block.lines == all) {
    ++ahead.next;
  } else {
    bytes.begin += block.lines * kLineBytes;
  }
}

// C [rows, columns] = keep C + A [rows, depth] B [depth, columns]. B is read in whole vectors.
inline void multiply(Matrix c, Keep keep, Scalars a, Matrix b, Extent size,
                     Ahead* ahead = nullptr) {
  const Index depth = ceil_div(size.depth, ceil_div(size.depth, kDepth));
  const Index width =
      depth * kTile > kCachedFloats ? kTile : kCachedFloats / depth / kPanel * kPanel;
  for (Index left = size.first_column; left < size.columns; left += width) {
    const Index right = least(left + width, size.columns);
    for (Index k = 0; k < size.depth; k += depth) {
      Block block{};
      block.a = a;
      block.b_stride = b.row_stride;
      block.c_stride = c.row_stride;
      block.depth = least(depth, size.depth - k);
      block.keep = k ? kAdd : keep;
      for (Index i = 0; i < size.rows; i += kRows) {
        block.a.data = a.data + i * a.row_stride + k * a.column_stride;
        if (k == 0 && keep.weight) block.keep.weight = keep.weight + i * keep.stride;
        for (Index j = left; j < right;) {
          const Index end = least(round_up(j + 1, kPanel), right);
          block.b = b.at(k, j);
          block.c = c.at(i, j);
          if (ahead) take_lines(block, *ahead);
          multiply_tile(block, least(kRows, size.rows - i), end - j);
          j = end;
        }
      }
    }
  }
}

}  // namespace
}  // namespace sase
