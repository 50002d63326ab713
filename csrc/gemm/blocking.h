// Cutting a product into register tiles, in blocks that stay in the caches.
#pragma once

#include "base/check.h"
#include "gemm/micro_kernel.h"

namespace sase {
namespace {

// Sums run over at most this many words in a register, which bounds rounding error. kMinNc columns
// of B that deep stay in L2, which is larger where there is AVX-512. With AVX2, a deep and narrow
// block beats a shallow and wide one, as it calls the micro-kernel less often.
constexpr Index kKc = kLanes == 16 ? 1024 : kLanes == 8 ? 640 : 320;
constexpr Index kMinNc = kLanes == 8 ? kNrMultiple : 2 * kNrMultiple;
constexpr Index kL2BlockFloats = 40 * 1024;  // the block of B that is to stay in L2

// C is [m, n], A is [m, k] and B is [k, n].
struct GemmSize {
  Index m, n, k;
  Index first_column = 0;  // columns of B and C before it are left alone
  bool in_order = false;
};

// A last tile of one or two rows keeps several partial sums, and so rounds differently from the
// rest. With this it does not, and C has the same bits however its rows and columns are cut.
SASE_INLINE GemmSize summed_in_order(GemmSize size) {
  size.in_order = true;
  return size;
}

SASE_INLINE void check_gemm(Matrix c, GemmSize size) {
  SASE_CHECK(size.m >= 0 && size.k > 0);
  SASE_CHECK(size.first_column >= 0 && size.first_column % kLanes == 0);
  SASE_CHECK(size.n >= size.first_column);
  SASE_CHECK(size.m <= 1 || c.row_stride >= min(size.n, kNr));
}

// Blocks of equal depth, none above `limit`.
SASE_INLINE Index even_depth(Index k, Index limit) { return ceil_div(k, ceil_div(k, limit)); }

// What one call of the micro-kernel does of a product.
struct TileRange {
  Range rows, columns, depth;
  Index block;  // counted along the depth
  bool in_order;
};

// nc, if a column of B's block takes `floats`.
SASE_INLINE Index block_width(Index floats) {
  return floats * kMinNc > kL2BlockFloats ? kMinNc : kL2BlockFloats / floats / kNr * kNr;
}

template <class Body>
SASE_INLINE void each_tile_of_block(Range rows, Range columns, Range depth, Index block,
                                    bool in_order, Body body) {
  for (Index i = rows.begin, last; i < rows.end; i = last) {
    // One or two rows in order would wait on FMA latency, so the last two tiles split evenly.
    const Index left = rows.end - i;
    last = i + (in_order && left > kMr && left <= kMr + 2 ? left / 2 : min(left, kMr));
    for (Index j = columns.begin; j < columns.end;) {
      const Index end = min(round_up(j + 1, kNr), columns.end);
      body(TileRange{{i, last}, {j, end}, depth, block, in_order});
      j = end;
    }
  }
}

// Calls body(tile) on each, in blocks of depth `kc`, for which a column of B takes `floats`.
template <class Body>
SASE_INLINE void each_tile(GemmSize size, Index kc, Index floats, Body body) {
  const Index nc = block_width(floats);
  for (Index left = size.first_column; left < size.n; left += nc) {
    for (Index k = 0, block = 0; k < size.k; k += kc, ++block) {
      each_tile_of_block({0, size.m}, {left, min(left + nc, size.n)}, {k, min(k + kc, size.k)},
                         block, size.in_order, body);
    }
  }
}

// `a` and `b` start at the tile, and `steps` is its depth in their words.
SASE_INLINE MicroKernelArgs args_for(const TileRange& tile, Matrix c, Beta beta, StridedView a,
                                     Matrix b, Index steps) {
  MicroKernelArgs args{};
  args.row = tile.rows.begin;
  args.column = tile.columns.begin;
  args.a = a;
  args.b = b.data;
  args.c = c.at(args.row, args.column);
  args.b_stride = b.row_stride;
  args.c_stride = c.row_stride;
  args.steps = steps;
  args.in_order = tile.in_order;
  args.beta = tile.block ? kAccumulate : beta.from_row(args.row);
  return args;
}

// The same from all of A and B.
SASE_INLINE MicroKernelArgs args_for(const TileRange& tile, Range steps, Matrix c, Beta beta,
                                     StridedView a, Matrix b) {
  return args_for(tile, c, beta, a.from(tile.rows.begin, steps.begin),
                  b.from_panel(tile.columns.begin).from_row(steps.begin), size(steps));
}

// Gives the micro-kernel as many lines to fetch as it has steps for.
SASE_INLINE void take_lines(MicroKernelArgs& args, Prefetch* prefetch) {
  if (!prefetch || prefetch->next == prefetch->last) return;
  ByteRange& bytes = *prefetch->next;
  const Index all = ceil_div(bytes.end - bytes.begin, kLineBytes);
  args.prefetch = bytes.begin;
  args.lines = min(args.steps / kStepsPerLine, all);
  if (args.lines == all) {
    ++prefetch->next;
  } else {
    bytes.begin += args.lines * kLineBytes;
  }
}

template <class Dot>
SASE_INLINE void run_tile(MicroKernelArgs& args, const TileRange& tile, Prefetch* prefetch) {
  take_lines(args, prefetch);
  multiply_tile<Dot>(args, size(tile.rows), size(tile.columns));
}

// The same, and then the epilogue if this is the last block of the depth `k`.
template <class Dot, class Epilogue>
SASE_INLINE void run_tile(MicroKernelArgs& args, const TileRange& tile, Prefetch* prefetch,
                          Matrix c, Index k, const Epilogue& epilogue) {
  const bool finishes = kHasEpilogue<Epilogue> && tile.depth.end == k;
  if (finishes && size(tile.rows) == kMr && size(tile.columns) == kNr && is_contiguous(args)) {
    take_lines(args, prefetch);
    args.last_lanes = kLanes;
    return micro_kernel<Dot, kMr, kNrVectors, true>(args, epilogue);
  }
  run_tile<Dot>(args, tile, prefetch);
  if (finishes) apply_epilogue(c, tile.rows, tile.columns, epilogue);
}

}  // namespace
}  // namespace sase
