// What the runtime hands to a kernel, and what each instruction set offers in return.
// Plain data and static functions only: an inline function here would be compiled once per
// instruction set, and the linker could then pick the AVX copy for the generic path.
#pragma once

#include "terms/call.h"

namespace sase {

static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
static constexpr Index element_bytes(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

// Whether neighbouring tokens, and not a token's features, are neighbours in memory.
static constexpr bool channels_first(const Tokens& tensor) {
  return tensor.token_stride == 1 && tensor.feature_stride != 1;
}

// Whether backward goes on from dS to the projection's gradient.
static constexpr bool wants_dz(const Gradients& grad) {
  return grad.h || grad.gate || grad.w1 || grad.b1 || grad.gate_weight || grad.gate_bias;
}

// Whether backward reads T: for a gradient, or to make the scores again.
static constexpr bool needs_hidden(const Call& call) {
  return wants_dz(call.grad) || call.grad.w2 || !call.out.scores;
}

constexpr Index kGroup = 16;          // tasks start at multiples of the widest vector
constexpr Index kPanelMultiple = 48;  // divisible by every instruction set's panel width
constexpr Index kRowMultiple = 24;    // and by the height of its register tile
constexpr Index kTile = 96;           // tokens per sweep of the weights
constexpr Index kRowStride = 112;     // a tile, one vector of slack, an odd number of cache lines
constexpr Index kHopBlock = kTile;    // rows of dM packed at a time

constexpr Index kRoundedDepth = 512;  // integers that share a step; the error grows as its root

// Room for an operand as integers, with its steps and spikes, in any layout.
static constexpr Index rounded_floats(Index lines, Index depth) {
  const Index pairs = depth / 2 + 2 * kGroup, blocks = ceil_div(depth, kRoundedDepth);
  return (round_up(lines, kPanelMultiple) + kGroup) * (pairs + 2 * blocks);
}

// Softmax pooling over some of a sequence's tokens, normalised by its own sum.
struct Partial {
  float *m, *max, *sum, *gram;  // [r, dv], [r], [r], [r, r]
};

// Consecutive real tokens of one sequence, all in one task.
struct Piece {
  Index sequence, batch;
  Index position;  // along n, at or before the first token
  Index count;
  Partial partial;  // forward's result
};

// The tokens [begin, end) of a tile, which belong to one piece.
struct Segment {
  const Piece* piece;
  Index begin, end;
  bool opens_piece;
};

// A tile's own memory. The comments give rows by columns.
struct TileBuffers {
  float *x, *xt;   // the scorer's input: tokens by d, and transposed
  float* gt;       // on the split route, the gate's projection, transposed
  float *v, *vt;   // the pooled values: tokens by dv, and transposed
  float* u;        // both branches after their activations: units by tokens
  float *t, *tt;   // T: da by tokens, and transposed
  float *s, *a;    // in backward, S and then dS, and A: r by tokens
  float *dz, *dx;  // units by tokens, and tokens by d or dv
  float *rounded_x, *rounded_gate_x, *rounded_xt, *rounded_dz, *rounded_dzt;  // as integers
};

// Up to kTile real tokens. A tile may span sequences, so that short ones fill the lanes.
struct Tile {
  Index first, count;  // in real tokens, numbered through the whole batch
  Index lanes;         // count, rounded up to whole groups
  bool opens_task;     // whether it is the first to add to its weight gradients
  Index batch[kTile], position[kTile];
  bool unbroken[kTile / kGroup];  // whether a group's tokens are neighbours in one row of h
  Index segment_count;
  Segment segments[kTile];
  TileBuffers buffers;
};

// A thread's own memory, for the hops that it has in hand.
struct Scratch {
  float *s, *a, *at;  // in forward: hops by tokens, and A transposed
  float* kept;        // the share of each hop that earlier tiles keep
  float *dattention, *dm;
};

// Backward reads the weights along their other axis.
struct TurnedWeights {
  float* w1;  // w1 above the gate's weight, in panels
  float* w2;  // [da, r]
};

struct Range {
  Index begin, end;
};

// One thread's part of some work on the weights.
struct Share {
  Index part, parts;
};

// One share of a stage: some tiles, in order, and a range of the axis along which it can be cut.
struct Work {
  const Tile* tiles;
  Index tile_count;
  Range range;
  const Scratch* scratch;
  const Tile* next;  // the tile that this thread will read after these, if it knows
  const TurnedWeights* turned;
  const Gradients* sums;  // where the weights' gradients are added up
};

using Stage = void (*)(const Call&, const Work&);

// A tile goes through the stages in this order. Shares of one stage write to different memory.
struct Kernel {
  Stage read;     // cannot be cut
  Stage project;  // by units, at multiples of kGroup
  Stage pool;     // by hops, unless G is wanted

  Stage read_for_backward;
  Stage hidden_layer;        // by units
  Stage attention;           // by hops
  Stage attention_gradient;  // by hops
  Stage score_gradient;      // by hops
  Stage hidden_gradient;     // by units
  Stage round_gradient;      // cannot be cut; this and the next only with integers
  Stage weight_gradient;     // by units
  Stage token_gradient;      // by columns of h, at multiples of kPanelMultiple
  Stage value_gradient;      // by columns of the values, likewise

  // These two take hops numbered through the batch. `terms` [B, r] sum to P.
  void (*finish)(const Call&, Range hops, float* terms);
  void (*start_backward)(const Call&, Range hops);
  void (*balance_weights)(const Call&, Share);
  void (*round_weight_rows)(const Call&, Share);
  void (*turn_weights)(const Call&, const TurnedWeights&, Share);
  double (*fma_loop)(Index steps);  // returns the floating-point operations done
};

}  // namespace sase
