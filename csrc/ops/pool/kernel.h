// What the driver hands to the stages, and what each instruction set offers in return.
#pragma once

#include "ops/pool/call.h"

namespace sase::pool {

// Whether backward goes on from dS to the projection's gradient.
static constexpr bool wants_dz(const Gradients& grad) {
  return grad.h || grad.gate || grad.w1 || grad.b1 || grad.gate_weight || grad.gate_bias;
}

// Whether the saved hidden layer has the scores too, and its elements for each token.
static constexpr bool saves_scores(const Call& call) {
  return call.out.hidden && call.out.hidden.dtype != kFloat32;
}
static constexpr Index saved_per_token(const Call& call) {
  return call.units + (saves_scores(call) ? 2 * call.r : 0);
}

// Whether backward reads T: for a gradient, or to make the scores again.
static constexpr bool needs_hidden(const Call& call) {
  return wants_dz(call.grad) || call.grad.w2 || !(call.out.scores || saves_scores(call));
}

// Whether backward sums delta in a pass of its own. dA alone needs no delta.
static constexpr bool sums_delta_ahead(const Call& call) {
  return !call.grad.attention && !call.sums_delta_in_tiles;
}

// Whether backward reads M.
static constexpr bool reads_m(const Call& call) {
  const bool empty = call.batch * call.n == 0;  // an empty dA is null, even if asked for
  return !empty && !call.dm_to_values_only && sums_delta_ahead(call);
}

// Whether backward packs all of w1 ahead, for the gradient of h.
static constexpr bool shares_packed_w1(const Call& call) {
  return call.grad.h && call.in.w1 && !call.packs_w1_as_used;
}

// Whether dZ is transposed for the product dZ^T w1, which then reads contiguous rows. With fewer
// units it stays in L1 as it is, and with fewer features it is read too seldom to repay that.
static constexpr bool transposes_dz(const Call& call) {
  return call.grad.h && call.in.w1 && call.arithmetic == kFloat32Fma && call.units >= 128 &&
         call.d >= 64;
}

// Whether tokens are cast as they are read.
static constexpr bool casts_tokens(const Call& call) { return call.input_dtype != call.dtype; }

// Whether the products read a tensor's tokens as bfloat16, with no copy in float32.
static constexpr bool stays_bfloat16(const Call& call, const Tokens& tensor) {
  return is_bfloat16(call.arithmetic) && (tensor.feature_stride == 1 || channels_first(tensor));
}

static constexpr bool keys_stay_bfloat16(const Call& call) {
  return call.in.w1 && !call.input_drop && stays_bfloat16(call, call.in.h);
}

// Whether tokens are packed for a product that has this many rows: A h, or dZ h in backward.
static constexpr bool repays_packing_tokens(const Call& call, Index rows) {
  return rows > 8 * call.vector_width;
}

// Whether the scorer's rows are written to, or read beyond a tile's tokens.
static constexpr bool needs_copy_of_keys(const Call& call) {
  return call.input_drop || call.in.gate.data || is_int16(call.arithmetic);
}

// What is pooled.
static constexpr const Tokens& values_of(const Call& call) {
  return call.in.values.data ? call.in.values : call.in.h;
}

// Whether that differs from the scorer's input, by separate values or by input dropout.
static constexpr bool has_own_values(const Call& call) {
  return call.in.values.data || call.input_drop;
}

// Whether T differs from the hidden layer as forward saves it.
static constexpr bool has_own_t(const Call& call) {
  return call.gated || call.hidden_drop || call.gelu;
}

// The arithmetic of the product dA = dM h^T.
static constexpr Arithmetic value_arithmetic(const Call& call) {
  return stays_bfloat16(call, values_of(call)) ? call.arithmetic : call.hop_arithmetic;
}

// Whether that product is made of dot products with the values' rows. These are slower than the
// GEMM, but spare a transpose, which few hops would not repay.
static constexpr bool takes_dot_products(const Call& call) {
  return call.dtype == kFloat32 && values_of(call).feature_stride == 1 && 64 * call.r <= call.dv;
}

// Whether backward needs the values transposed, for dM h^T.
static constexpr bool transposes_values(const Call& call) {
  return !call.dm_to_values_only && !takes_dot_products(call);
}

constexpr Index kGroup = kMaxLanes;       // tokens that are saved together, and fill whole vectors
constexpr Index kTile = 2 * kNrMultiple;  // tokens that go through the weights together
constexpr Index kRowStride = 112;   // a tile, one vector of slack, an odd number of cache lines
constexpr Index kHopBlock = kTile;  // rows of dM packed at a time

constexpr Index kColumnBlock = 16 * kNrMultiple;  // of a token gradient, that stay in L2
constexpr Index kGramBlock = kNrMultiple;         // rows of G that end at the same column
constexpr Index kW1Block = 2 * kNrMultiple;       // columns of w1 packed at a time

// Softmax pooling over some of a sequence's tokens, normalised by its own sum.
struct Partial {
  float *m, *max, *sum, *gram;  // [r, dv], [r], [r], [r, r]
};

// Consecutive real tokens of one sequence, all in one task.
struct Chunk {
  Index sequence, batch;
  Index position;  // along n, at or before the first token
  Index count;
  Partial partial;  // forward's result
  bool writes_m;    // whether it is a whole sequence, whose M is wanted in 16 bits
};

// A sequence of several chunks, with each one's share of each hop's softmax sum.
struct SplitSequence {
  const Chunk* chunks;
  Index count;
  double* shares;  // [count, r]
};

// The tokens [begin, end) of a tile, which belong to one chunk.
struct Segment {
  const Chunk* chunk;
  Index begin, end;
  bool opens_chunk, closes_chunk;
};

// A tile's own memory. The comments give rows by columns.
struct TileBuffers {
  float *x, *xt;                           // the scorer's input: tokens by d, and transposed
  const std::uint16_t **x_rows, **v_rows;  // each token's address, if it stays in bfloat16
  float* gt;                               // on the split route, the gate's projection, transposed
  float *v, *vt;                           // the pooled values: tokens by dv, and transposed
  float* u;                                // both branches after their activations: units by tokens
  float *t, *tt;                           // T: da by tokens, and transposed
  float* s;                                // in backward, S and then dS: r by tokens
  float *a, *at;    // A, in backward or for G: r by tokens; and transposed, for G
  float* rescale;   // for G, the factor of each hop's earlier sums
  float *dz, *dzt;  // units by tokens, and transposed
  float* dx;        // tokens by d or dv
  float *int16_x, *int16_gate_x, *int16_xt, *int16_dz, *int16_dzt;  // as integers
};

// Up to kTile real tokens. A tile may span sequences, so that short ones fill the lanes.
struct Tile {
  Index first, count;  // in real tokens, numbered through the whole batch
  Index lanes;         // count, rounded up to whole groups
  bool opens_task;     // whether it is the first to add to its weight gradients
  Index batch[kTile], position[kTile];
  bool contiguous[kTile / kGroup];  // whether a group's tokens are neighbours in one row of h
  Index segment_count;
  Segment segments[kTile];
  TileBuffers buffers;
};

// A thread's own memory, for the hops that it has in hand.
struct Scratch {
  float *s, *a;        // in forward: hops by tokens. A is in bfloat16 if the hops' products are.
  float* rescale;      // the factor of each hop's earlier M
  float* renormalize;  // the factor of each hop's updated M, if A is rounded
  float *dattention, *dm;
  float* w1;    // a block of its columns, if it is packed as it is used
  float* gemm;  // for operands that are converted
};

// Backward reads the weights along their other axis.
struct BackwardWeights {
  float* w1;        // w1 above the gate's weight, in panels, unless it is packed as it is used
  TypedPointer w2;  // [da, r]
};

// One share of a stage: some tiles, in order, and a range of the axis along which it can be cut.
struct Work {
  const Tile* tiles;
  Index tile_count;
  Range range;
  const Scratch* scratch;
  const Tile* next;  // the tile that this thread will read after these, if it knows
  const BackwardWeights* weights;
  const WeightGradients* sums;
};

using Stage = void (*)(const Call&, const Work&);

// A tile goes through the stages in this order. Shares of one stage write to different memory.
struct Kernel {
  Index vector_width;  // in floats

  Stage read;                 // cannot be cut
  Stage project;              // by units, at multiples of kGroup
  Stage score_and_pool;       // by hops
  Stage transpose_attention;  // by hops, at multiples of kGroup; this and the next only for G
  Stage gram;                 // by hops, at multiples of kGramBlock

  Stage read_for_backward;
  Stage hidden_layer;        // by units
  Stage attention;           // by hops
  Stage attention_gradient;  // by hops
  Stage score_gradient;      // by hops
  Stage hidden_gradient;     // by units
  Stage quantize_gradient;   // cannot be cut; this and the next only with integers
  Stage weight_gradient;     // by units
  Stage transpose_dz;        // by the units of both branches
  Stage token_gradient;      // by columns of h, at multiples of kNrMultiple
  Stage value_gradient;      // by columns of the values, likewise

  // These two take hops numbered through the batch. `terms` [B, r] sum to P.
  void (*finish)(const Call&, Range hops, float* terms);
  void (*start_backward)(const Call&, Range hops);
  void (*merge)(const Call&, const SplitSequence&, Range hops);
  void (*equilibrate_weights)(const Call&, ThreadShare);
  void (*quantize_weight_rows)(const Call&, ThreadShare);
  void (*transpose_w1)(const Call&);
  void (*pack_weights)(const Call&, const BackwardWeights&, ThreadShare);
  void (*convert)(TypedPointer to, TypedPointer from, Index count);
};

}  // namespace sase::pool
