// The operands of the three large products as 16-bit integers, in a call that uses them.
//
//   Z = w1 h^T      equilibrated by feature, on the norms of w1's columns
//   dw1 = dZ h      by token, on those of dZ's columns, and the gate's apart
//   dh = dZ^T w1    by unit, on those of w1's rows
//
// Throughout, the gate's weight lies below w1, and the driver has made all weights float32.
#pragma once

#include "ops/pool/stages/tile.h"

namespace sase::pool {
namespace {

// Equilibration holds the error in Z to TF32's in total, but ours falls on all units alike. That
// shows where TF32's falls on units that are saturated, or that w2 all but ignores. So the
// deviations of Z and of the scores have limits of their own.
constexpr float kMaxError = 2e-3f, kMaxScoreError = 1e-2f;

inline bool uses_int16(const Call& call) { return is_int16(call.arithmetic); }

// For one of the three. `operands` has to outlive the product.
inline GemmOptions for_large_product(const Call& call, const Work& work, Prefetch* prefetch,
                                     const Int16Operands& operands) {
  return {call.arithmetic, work.scratch->gemm, prefetch, &operands};
}

inline Int16Matrix weight_rows(const Call& call) {
  return {call.int16.rows, call.units, call.d, Int16Matrix::kByRows};
}

inline Int16Operands for_projection(const Call& call, const Tile& tile, Index first_unit = 0) {
  return {weight_rows(call),
          {tile.buffers.int16_xt, kTile, call.d, Int16Matrix::kInPanels},
          first_unit};
}

inline Int16Operands for_weight_gradient(const Call& call, const Tile& tile, Index first_unit) {
  float* tokens = first_unit < call.da ? tile.buffers.int16_x : tile.buffers.int16_gate_x;
  return {{tile.buffers.int16_dz, call.units, tile.count, Int16Matrix::kByRows},
          {tokens, call.d, tile.count, Int16Matrix::kInPanels},
          first_unit};
}

inline Int16Matrix weight_columns(const Call& call) {
  return {call.int16.columns, call.d, call.units, Int16Matrix::kInPanels};
}

inline Int16Operands for_token_gradient(const Call& call, const Tile& tile) {
  return {{tile.buffers.int16_dzt, kTile, call.units, Int16Matrix::kByColumns},
          weight_columns(call)};
}

// Calls body(weight, its first unit).
template <class Body>
SASE_INLINE void each_weight(const Call& call, Body body) {
  body(row_major_a(call.in.w1, call.d).floats(), 0);
  if (call.gated) body(row_major_a(call.in.gate_weight, call.d).floats(), call.da);
}

inline float max_error(const Call& call) {
  Vec longest = splat(kMaxScoreError / kMaxError);
  for (Index i = 0; i < call.r; i += kLanes) {
    longest =
        at_least(longest, row_norms(row_major_a(call.in.w2, call.da).floats(), i, call.r, call.da));
  }
  return kMaxScoreError / max_lanes(longest);
}

inline void equilibrate_weights(const Call& call, ThreadShare share) {
  const Int16Weights& to = call.int16;
  if (to.rows && share.part == 0) *to.max_error = max_error(call);
  const Range features = range_of(share, call.d, kGroup), units = range_of(share, call.da, kGroup);
  for (Index j = features.begin; to.rows && j < features.end; j += kLanes) {
    Vec norms = {};
    each_weight(call, [&](StridedView w, Index) { norms += column_norms(w, j, call.d, call.da); });
    set_equilibration(to.by_feature, j, call.d, norms);
  }
  for (Index i = units.begin; to.columns && i < units.end; i += kLanes) {
    each_weight(call, [&](StridedView w, Index first) {
      set_equilibration(to.by_unit, first + i, first + call.da, row_norms(w, i, call.da, call.d));
    });
  }
}

inline void quantize_weight_rows(const Call& call, ThreadShare share) {
  const Range units = range_of(share, call.da, kGroup);
  each_weight(call, [&](StridedView w, Index first) {
    w.data += units.begin * call.d;
    quantize_rows(weight_rows(call), first + units.begin, w, size(units),
                  call.int16.by_feature.inverses, kUniform);
  });
}

inline void quantize_weight_columns(const Call& call, Matrix packed, Range columns) {
  quantize_columns(weight_columns(call), packed, columns, call.int16.by_unit.inverses, kUniform);
}

// What falls back rests on the weights and on an aligned vector of tokens, not on the tile. So a
// backward that recomputes Z gets forward's very bits, which the saved max and sum go with.
template <class Source>
void quantize_keys(const Call& call, const Tile& tile, Source transposed) {
  const Int16Operands to = for_projection(call, tile);
  quantize_columns(to.b, transposed, {0, tile.count}, call.int16.by_feature.norms,
                   [&](Index block) {
                     const float weights_scale = to.a.max_scale(block, {0, call.units});
                     const float scale = *call.int16.max_error / kErrorPerScales / weights_scale;
                     return Limits{true, scale < kMaxScale ? scale : kMaxScale};
                   });
}

// The same from x.rows. Of x.transposed it fills only what the projection will read.
inline void quantize_and_transpose_keys(const Call& call, const Tile& tile, const TileViews& x) {
  quantize_keys(call, tile, Transposed{x.rows});
  transpose_unquantized(x.transposed, x.rows, tile.count, for_projection(call, tile));
}

// One weight's rows of dZ, and the tokens. Each weight is equilibrated apart: a huge token that
// saturates one branch and not the other would otherwise drown the smaller gradient.
inline void quantize_for_weight(const Call& call, const Tile& tile, Matrix keys, Index first_unit) {
  const StridedView dz = {tile.buffers.dz + first_unit * kRowStride, kRowStride, 1};
  float norms[kTile], inverses[kTile];
  for (Index j = 0; j < tile.count; j += kLanes) {
    set_equilibration({norms, inverses}, j, tile.count, column_norms(dz, j, tile.count, call.da));
  }
  const Int16Operands to = for_weight_gradient(call, tile, first_unit);
  quantize_rows(to.a, first_unit, dz, call.da, inverses, kFinite);
  quantize_columns(to.b, keys, {0, call.d}, norms, kFinite);
}

// dZ in both layouts, and the tokens. No activation follows, so these need no other limit.
inline void quantize_for_gradients(const Call& call, const Tile& tile, Matrix keys) {
  if (call.grad.w1) quantize_for_weight(call, tile, keys, 0);
  if (call.grad.gate_weight) quantize_for_weight(call, tile, keys, call.da);
  if (call.grad.h) {
    quantize_columns(for_token_gradient(call, tile).a, tile_rows(tile.buffers.dz), {0, tile.count},
                     call.int16.by_unit.norms, kFinite);
  }
}

}  // namespace
}  // namespace sase::pool
