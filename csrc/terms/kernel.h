// What the driver hands to a kernel, and what each instruction set offers in return.
// Plain data and static functions only: an inline function here would be compiled once per
// instruction set, and the linker could then pick the AVX copy for the generic path.
#pragma once

#include "terms/call.h"

namespace sase {

static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
static constexpr Index element_bytes(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

constexpr Index kGroup = 16;          // tasks start at multiples of the widest vector
constexpr Index kPanelMultiple = 48;  // divisible by every instruction set's panel width
constexpr Index kTile = 96;           // tokens per sweep of the weights
constexpr Index kRowStride = 112;     // a tile, one vector of slack, an odd number of cache lines
constexpr Index kHopBlock = kTile;    // rows of dM packed at a time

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

struct Task {
  const Piece* pieces;
  Index first, count;  // in real tokens, numbered through the whole batch
  Index hop, hops;     // forward may take a share of the hops
};

// One thread's tile buffers. The comments give rows by columns.
struct Scratch {
  float *x, *xt;  // the scorer's input: tokens by d, and transposed
  float *v, *vt;  // the pooled values: tokens by dv, and transposed
  float *u, *t;   // both branches after their activations, and T: units or da by tokens
  float *s, *a;   // scores and attention: r by tokens
  float* turned;  // A or T transposed
  float* kept;    // [r]: the share of each hop that earlier tiles keep
  float *dattention, *dz, *dx, *dm;
};

// Backward reads the weights along their other axis.
struct TurnedWeights {
  float* w1;  // w1 above the gate's weight, in panels
  float* w2;  // [da, r]
};

struct Kernel {
  void (*forward)(const Call&, const Task&, const Scratch&);
  // These two take hops [begin, end), numbered through the batch. `terms` [B, r] sum to P.
  void (*finish)(const Call&, Index begin, Index end, float* terms);
  void (*start_backward)(const Call&, Index begin, Index end);
  void (*turn_weights)(const Call&, const TurnedWeights&, Index part, Index parts);
  void (*backward)(const Call&, const Task&, const Scratch&, const TurnedWeights&,
                   const Gradients&);
  double (*fma_loop)(Index steps);  // returns the floating-point operations done
};

}  // namespace sase
