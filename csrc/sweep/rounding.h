// The operands of the three large products as 16-bit integers, in a call that uses them.
//
//   Z = w1 h^T      balanced by feature, on the norms of w1's columns
//   dw1 = dZ h      by token, on those of dZ's columns, and the gate's apart
//   dh = dZ^T w1    by unit, on those of w1's rows
//
// Throughout, the gate's weight lies below w1.
#pragma once

#include "sweep/tile.h"

namespace sase {
namespace {

// Balancing holds the error in Z to TF32's in total, but ours falls on all units alike. That shows
// where TF32's falls on units that are saturated, or that w2 all but ignores. So the deviations of
// Z and of the scores have limits of their own.
constexpr float kMostError = 2e-3f, kMostScoreError = 1e-2f;

inline bool rounds(const Call& call) { return call.product.kind != kFloat32Product; }

inline Rounded weight_rows(const Call& call) {
  return {call.rounded.rows, call.units, call.d, Rounded::kByRows};
}

inline Integers for_projection(const Call& call, const Tile& tile, Index first_unit = 0) {
  return {call.product,
          weight_rows(call),
          {tile.buffers.rounded_xt, kTile, call.d, Rounded::kInPanels},
          first_unit};
}

inline Integers for_weight_gradient(const Call& call, const Tile& tile, Index first_unit) {
  float* tokens = first_unit < call.da ? tile.buffers.rounded_x : tile.buffers.rounded_gate_x;
  return {call.product,
          {tile.buffers.rounded_dz, call.units, tile.count, Rounded::kByRows},
          {tokens, call.d, tile.count, Rounded::kInPanels},
          first_unit};
}

inline Rounded weight_columns(const Call& call) {
  return {call.rounded.columns, call.d, call.units, Rounded::kInPanels};
}

inline Integers for_token_gradient(const Call& call, const Tile& tile) {
  return {call.product,
          {tile.buffers.rounded_dzt, kTile, call.units, Rounded::kByColumns},
          weight_columns(call)};
}

// Calls body(weight, its first unit).
template <class Body>
SASE_INLINE void each_weight(const Call& call, Body body) {
  body(Scalars{call.in.w1, call.d, 1}, 0);
  if (call.gated) body(Scalars{call.in.gate_weight, call.d, 1}, call.da);
}

inline float most_error(const Call& call) {
  Vec longest = splat(kMostScoreError / kMostError);
  for (Index i = 0; i < call.r; i += kLanes) {
    longest = at_least(longest, row_norms({call.in.w2, call.da, 1}, i, call.r, call.da));
  }
  return kMostScoreError / max_lanes(longest);
}

inline void balance_weights(const Call& call, Share share) {
  const RoundedWeights& to = call.rounded;
  if (to.rows && share.part == 0) *to.most_error = most_error(call);
  const Range features = range_of(share, call.d, kGroup), units = range_of(share, call.da, kGroup);
  for (Index j = features.begin; to.rows && j < features.end; j += kLanes) {
    Vec norms = {};
    each_weight(call, [&](Scalars w, Index) { norms += column_norms(w, j, call.d, call.da); });
    set_balance(to.by_feature, j, call.d, norms);
  }
  for (Index i = units.begin; to.columns && i < units.end; i += kLanes) {
    each_weight(call, [&](Scalars w, Index first) {
      set_balance(to.by_unit, first + i, first + call.da, row_norms(w, i, call.da, call.d));
    });
  }
}

inline void round_weight_rows(const Call& call, Share share) {
  const Range units = range_of(share, call.da, kGroup);
  each_weight(call, [&](Scalars w, Index first) {
    w.data += units.begin * call.d;
    round_rows(weight_rows(call), first + units.begin, w, size(units),
               call.rounded.by_feature.inverses, kEven);
  });
}

inline void round_weight_columns(const Call& call, Matrix packed, Range columns) {
  round_columns(weight_columns(call), packed, columns, call.rounded.by_unit.inverses, kEven);
}

// What is refused rests on the weights and on an aligned vector of tokens, not on the tile. So a
// backward that recomputes Z gets forward's very bits, which the saved max and sum go with.
template <class Source>
void round_keys(const Call& call, const Tile& tile, Source turned) {
  const Integers to = for_projection(call, tile);
  round_columns(to.b, turned, {0, tile.count}, call.rounded.by_feature.norms, [&](Index block) {
    const float weights_step = to.a.coarsest_step(block, {0, call.units});
    const float coarsest = *call.rounded.most_error / kErrorPerSteps / weights_step;
    return Standard{true, coarsest < kCoarsestStep ? coarsest : kCoarsestStep};
  });
}

// The same from x.rows. Of x.turned it fills only what the projection will read.
inline void round_and_turn_keys(const Call& call, const Tile& tile, const BothWays& x) {
  round_keys(call, tile, Transposed{x.rows});
  transpose_unrounded(x.turned, x.rows, tile.count, for_projection(call, tile));
}

// One weight's rows of dZ, and the tokens. Each weight has its own balance: a huge token that
// saturates one branch and not the other would otherwise drown the smaller gradient.
inline void round_for_weight(const Call& call, const Tile& tile, Matrix keys, Index first_unit) {
  const Scalars dz = {tile.buffers.dz + first_unit * kRowStride, kRowStride, 1};
  float norms[kTile], inverses[kTile];
  for (Index j = 0; j < tile.count; j += kLanes) {
    set_balance({norms, inverses}, j, tile.count, column_norms(dz, j, tile.count, call.da));
  }
  const Integers to = for_weight_gradient(call, tile, first_unit);
  round_rows(to.a, first_unit, dz, call.da, inverses, kFinite);
  round_columns(to.b, keys, {0, call.d}, norms, kFinite);
}

// dZ both ways round, and the tokens. No activation follows, so balancing is enough for these.
inline void round_for_gradients(const Call& call, const Tile& tile, Matrix keys) {
  if (call.grad.w1) round_for_weight(call, tile, keys, 0);
  if (call.grad.gate_weight) round_for_weight(call, tile, keys, call.da);
  if (call.grad.h) {
    round_columns(for_token_gradient(call, tile).a, row_major(tile.buffers.dz), {0, tile.count},
                  call.rounded.by_unit.norms, kFinite);
  }
}

}  // namespace
}  // namespace sase
