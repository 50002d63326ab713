// What the driver and the stages share: one call's buffers, and the table of stages.
//
// Sequences are ranked by falling length, so those that still run at a step are the first ranks.
// The reverse direction takes each sequence from its own last token. Both directions therefore have
// the same steps, and real tokens are numbered by step and then by rank, as in a PackedSequence.
#pragma once

#include "gemm/types.h"
#include "ops/recurrent/args.h"

namespace sase::recurrent {

constexpr Index kGroup = kMaxLanes;  // units whose gates lie side by side in forward's products
constexpr Index kMaxRows = 96;       // of one product
constexpr Index kMaxDepth = 256;     // tokens of one product for a weight's gradient

struct Schedule {
  Index steps;             // of the longest sequence
  const Index* sequences;  // [B] by rank
  const Index* lengths;    // [B] by rank
  const Index* offsets;    // [steps + 1] each step's first token
};

// A weight as a product's B. It is read in place if `packed` has no words.
struct Weight {
  TypedPointer data;
  PackedB packed;
};

struct Direction {
  Weight w_ih, w_hh;
  float *b_ih, *b_hh;  // in forward's order of columns

  // [B, state_stride], with each part of the batch together. Step s reads h[s % 2], and writes the
  // other. Backward keeps their gradients in h[0] and c.
  float *h[2], *c;

  // Backward's, with a row for each token of a window of steps. An LSTM's first two are the same.
  float *d_input_gates, *d_hidden_gates, *dx;
};

struct Call : Settings {
  Inputs in, grad;
  Outputs out, grad_out;
  Schedule schedule;
  Direction direction[2];
};

static constexpr Index gates(const Settings& s) { return s.lstm ? 4 : 3; }
static constexpr bool is_projected(const Settings& s) { return s.features == 0; }
// The columns of x that a direction reads. The last direction's range ends at x's width.
static constexpr Range input_columns(const Settings& s, Index direction) {
  const Index width = gates(s) * s.units;
  return is_projected(s) ? Range{direction * width, (direction + 1) * width} : Range{0, s.features};
}
static constexpr Index padded_units(const Settings& s) { return round_up(s.units, kGroup); }
static constexpr Index state_stride(const Settings& s) { return padded_stride(s.units); }
static constexpr Index gate_stride(const Settings& s) {
  return padded_stride(gates(s) * padded_units(s));
}
// Of one token: a value for each gate, one more, and the h that it started from. See cells.h.
static constexpr Index saved_floats(const Settings& s) { return (gates(s) + 2) * padded_units(s); }

static constexpr Index real_tokens(const Schedule& s) { return s.offsets[s.steps]; }
static constexpr Index running(const Schedule& s, Index step) {
  return s.offsets[step + 1] - s.offsets[step];
}

// Part p of the batch has the ranks p, p + batch_parts, and so on, and so about equal work.
static constexpr Index state_row(const Settings& s, Index rank) {
  return rank % s.batch_parts * ceil_div(s.sequences, s.batch_parts) + rank / s.batch_parts;
}

// A token's features in one of the call's tensors [n, B, width].
static inline TypedPointer token_at(const Tokens& tensor, Dtype dtype, Index sequence, Index t) {
  return TypedPointer{const_cast<void*>(tensor.data), dtype} +
         (sequence * tensor.batch_stride + t * tensor.token_stride);
}

// One thread's share of the steps: some units of one direction, for one part of the batch.
struct alignas(128) Task {
  Index direction, batch_part;
  Range units;
  float* operand;  // for prepare_a

  // Forward's. Tasks that differ only in their units share the gates, each with its own columns.
  float* x;                           // [kMaxRows, padded_stride(features)]
  float *input_gates, *hidden_gates;  // [kMaxRows, gate_stride]
  Range projected;                    // rows of input_gates that no step has used yet
  bool downwards;                     // the order in which the last product read the weight
};

// One thread's share of the gradients that a window of steps adds to one direction's weights and x.
struct GradientTask {
  Index direction;
  ThreadShare share;
  float *operand, *x;  // for prepare_a, and [kMaxDepth, padded_stride(features)]
  float* transposed;   // [kMaxRows, padded_stride(kMaxDepth)]
  PackedB inputs[2];   // kMaxDepth tokens of x, and of the h that they started from
};

struct Kernel {
  void (*pack_for_forward)(const Call&, Index direction, ThreadShare);
  void (*pack_for_backward)(const Call&, Index direction, ThreadShare);
  void (*quantize)(const PackedB&);
  void (*forward_step)(const Call&, Task&, Index step);
  void (*backward_round)(const Call&, Task&, Range window, Index round);
  void (*window_gradients)(const Call&, const GradientTask&, Range window);
  void (*join_input_gradients)(const Call&, Range window, ThreadShare);
  void (*convert)(TypedPointer to, TypedPointer from, Index count);
};

}  // namespace sase::recurrent
