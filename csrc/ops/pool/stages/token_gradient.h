// Backward's last stages, which take dZ and dM to the gradients of h and of the values.
#pragma once

#include "ops/pool/stages/scorer.h"

namespace sase::pool {
namespace {

inline void transpose_dz(const Call& call, const Work& work) {
  for (const Tile& tile : tiles_of(work)) {
    transpose_rows(row_major(tile.buffers.dzt, padded_stride(call.units)),
                   tile_rows(tile.buffers.dz), work.range, tile.count);
  }
}

inline OperandA dzt_of(const Call& call, const Tile& tile) {
  return transposes_dz(call) ? OperandA{tile.buffers.dzt, padded_stride(call.units), 1}
                             : OperandA{tile.buffers.dz, 1, kRowStride};
}

inline Matrix dx_of(const Tile& tile) { return panels(tile.buffers.dx, kTile); }

// The gradient of h or of the values, [batch, n, width]. Products write a tile's rows of it in
// place if those are floats that follow each other. Otherwise, and for dropout, which takes whole
// vectors, they go by way of the tile's buffer.
struct TokenGradient {
  const Call& call;
  void* data;
  Index width;
  bool has_dropout;

  bool in_place(const Tile& tile) const {
    return call.dtype == kFloat32 && !has_dropout && is_gapless(call, tile);
  }
  Matrix rows(const Tile& tile) const {
    if (!in_place(tile)) return dx_of(tile);
    return row_major(static_cast<float*>(data) + row_of(call, tile, 0) * width, width);
  }
  // The buffer has room for whole vectors, which are quicker to write.
  Index columns_to_write(const Tile& tile, Index count) const {
    return in_place(tile) ? count : round_up(count, kLanes);
  }
  void finish(const Tile& tile, Range columns) const {
    if (!in_place(tile)) write_tokens(data, call, width, tile, columns, dx_of(tile));
  }
};

// Calls body(columns) on even blocks of a share's columns, whose dx then stays in cache.
template <class Body>
SASE_INLINE void each_column_block(Range all, Body body) {
  const Index width = round_up(even_depth(size(all), kColumnBlock), kNrMultiple);
  for (Index left = all.begin; left < all.end; left += width)
    body({left, min(left + width, all.end)});
}

// dx = beta dx + A^T dM. A block of dM is packed once for all the tiles of its sequence.
inline void pooled_gradient(const Call& call, const Work& work, const TokenGradient& dx,
                            Range columns, Beta beta) {
  const Matrix dm = panels(work.scratch->dm, kHopBlock);
  for (Index hop = 0; hop < call.r; hop += kHopBlock) {
    const Index hops = min(kHopBlock, call.r - hop);
    Index packed = -1;
    for (const Tile& tile : tiles_of(work)) {
      for (const Segment& segment : segments_of(tile)) {
        const Index sequence = segment.chunk->sequence;
        const TypedPointer dm_rows = call.grad_out.dm + (sequence * call.r + hop) * call.dv;
        const auto row = [&](Index i) { return dm_rows + (i * call.dv + columns.begin); };
        if (sequence != packed) pack_b_rows(call.hop_arithmetic, dm, row, hops, size(columns));
        packed = sequence;
        gemm(dx.rows(tile).from_row(segment.begin).from_panel(columns.begin),
             hop ? kAccumulate : beta,
             {tile.buffers.a + hop * kRowStride + segment.begin, 1, kRowStride},
             packed_b(call.hop_arithmetic, dm),
             {segment.end - segment.begin, dx.columns_to_write(tile, size(columns)), hops},
             for_hops(call, work));
      }
    }
  }
}

// On the split route dZ itself goes back, and PyTorch takes it from there.
inline void projection_gradient(const Call& call, const Work& work, void* gradient,
                                Index first_row) {
  if (!gradient) return;
  for (const Tile& tile : tiles_of(work)) {
    transpose_rows(dx_of(tile), tile_rows(tile.buffers.dz).from_row(first_row), work.range,
                   tile.count);
    write_tokens(gradient, call, call.da, tile, work.range, dx_of(tile));
  }
}

// Some columns of w1 above the gate's weight.
inline void pack_w1(const Call& call, Matrix to, Range columns) {
  const auto row = [&](Index i) { return weights_of_unit(call, i) + columns.begin; };
  pack_b_rows(call.arithmetic, to, row, call.units, size(columns));
}

// dx = dZ^T w1
inline void key_gradient(const Call& call, const Work& work, const TokenGradient& dx,
                         Range columns) {
  // `w1` is packed from column `offset` on.
  const auto multiply = [&](float* w1, Index offset, Range block) {
    for (const Tile& tile : tiles_of(work)) {
      gemm(dx.rows(tile).from_panel(offset), kOverwrite, dzt_of(call, tile),
           packed_b(call.arithmetic, panels(w1, call.units)),
           {tile.count, dx.columns_to_write(tile, block.end - offset), call.units,
            block.begin - offset},
           for_large_product(call, work, nullptr, for_token_gradient(call, tile)));
    }
  };
  if (!call.packs_w1_as_used) return multiply(work.weights->w1, 0, columns);
  for (Index left = columns.begin; left < columns.end; left += kW1Block) {
    const Range block = {left, min(left + kW1Block, columns.end)};
    pack_w1(call, panels(work.scratch->w1, call.units), block);
    multiply(work.scratch->w1, left, block);
  }
}

// dh = dZ^T w1 + A^T dM, where the second term goes to the values if they are separate.
inline void token_gradient(const Call& call, const Work& work) {
  if (!call.in.w1) {
    projection_gradient(call, work, call.grad.h, 0);
    projection_gradient(call, work, call.grad.gate, call.da);
    return;
  }
  const TokenGradient dx = {call, call.grad.h, call.d, call.input_drop != 0};
  each_column_block(work.range, [&](Range columns) {
    key_gradient(call, work, dx, columns);
    for (const Tile& tile : tiles_of(work)) {
      Dropout(call, tile, kInputDropout).apply(dx.rows(tile), tile.count, columns);
    }
    if (!call.in.values.data) pooled_gradient(call, work, dx, columns, kAccumulate);
    for (const Tile& tile : tiles_of(work)) dx.finish(tile, columns);
  });
}

inline void value_gradient(const Call& call, const Work& work) {
  const TokenGradient dx = {call, call.grad.values, call.dv, false};
  each_column_block(work.range, [&](Range columns) {
    pooled_gradient(call, work, dx, columns, kOverwrite);
    for (const Tile& tile : tiles_of(work)) dx.finish(tile, columns);
  });
}

}  // namespace
}  // namespace sase::pool
