// Forward's last stages: G = A A^T. As in SYRK, the blocks above the diagonal are not multiplied,
// unless a chunk is short.
#pragma once

#include "ops/pool/stages/scorer.h"

namespace sase::pool {
namespace {

// With fewer tokens, multiplying the upper triangle too is quicker than copying it.
constexpr Index kMinMirroredTokens = 24;

inline Matrix at_of(const Tile& tile) { return panels(tile.buffers.at, kTile); }

inline void transpose_attention(const Call&, const Work& work) {
  for (const Tile& tile : tiles_of(work)) {
    transpose_rows(at_of(tile), tile_rows(tile.buffers.a), work.range, tile.count);
  }
}

inline void add_to_gram(const Call& call, const Work& work, const Tile& tile,
                        const Segment& segment, Range rows) {
  const Matrix g = row_major(segment.chunk->partial.gram, call.r);
  const bool mirrors = segment.chunk->count >= kMinMirroredTokens;
  const Index columns = mirrors ? rows.end : call.r;

  // The earlier value is scaled on both sides.
  const float* rescale = tile.buffers.rescale;
  for (Index i = rows.begin; !segment.opens_chunk && i < rows.end; ++i) {
    float* row = g.at(i, 0);
    for (Index j = 0; j < columns; ++j) row[j] *= rescale[j];
  }
  gemm(g.from_row(rows.begin), segment.opens_chunk ? kOverwrite : Beta{rescale + rows.begin, 1},
       {tile.buffers.a + rows.begin * kRowStride + segment.begin, kRowStride, 1},
       at_of(tile).from_row(segment.begin), {size(rows), columns, segment.end - segment.begin},
       for_hops(call, work));
  if (!mirrors || !segment.closes_chunk) return;
  // What lies left of the diagonal block goes above it.
  transpose_exactly<Float32>(g.at(0, rows.begin), call.r, g.at(rows.begin, 0), call.r, size(rows),
                             rows.begin);
}

inline void gram(const Call& call, const Work& work) {
  for (const Tile& tile : tiles_of(work)) {
    for (const Segment& segment : segments_of(tile)) {
      for (Index top = work.range.begin; top < work.range.end; top += kGramBlock) {
        add_to_gram(call, work, tile, segment, {top, min(top + kGramBlock, work.range.end)});
      }
    }
  }
}

}  // namespace
}  // namespace sase::pool
