// The rest of backward, as large products over a window of steps:
//
//   dW_ih += dGᵀ x      dW_hh += dGᵀ h      db += Σ dG      dx = dG W_ih
//
// Each task has its own rows or columns of the weights' gradients, so no thread needs a copy of
// them.
#pragma once

#include "ops/recurrent/stages/backward.h"

namespace sase::recurrent {
namespace {

// Tokens of x from `first` on, which is one of `step` or of a later one.
inline PackedB pack_input(const Call& call, const GradientTask& task, Index step, Index first,
                          Index tokens, Range columns) {
  const Index* offsets = call.schedule.offsets;
  const bool in_place = call.in.x.feature_stride == 1;
  void* rows[kMaxDepth];
  for (Index k = 0; k < tokens; ++k) {
    while (first + k >= offsets[step + 1]) ++step;
    const Index rank = first + k - offsets[step];
    float* copy = task.x + k * padded_stride(call.features);
    if (!in_place) read_input(copy, call, task.direction, step, rank);
    rows[k] = in_place
                  ? token_of(call, call.in.x, call.input_dtype, task.direction, step, rank).data
                  : copy;
  }
  const Dtype dtype = in_place ? call.input_dtype : kFloat32;
  return pack_and_quantize_rows(task.inputs[0], tokens, size(columns), [&](Index k) {
    return TypedPointer{rows[k], dtype} + columns.begin;
  });
}

inline void weight_gradients(const Call& call, const GradientTask& task, Range window) {
  const Direction& d = call.direction[task.direction];
  const Inputs& grad = call.grad;
  const auto of = [&](TypedPointer forward, TypedPointer reverse) {
    return static_cast<float*>((task.direction ? reverse : forward).data);
  };
  float* dw[] = {of(grad.w_ih, grad.w_ih_reverse), of(grad.w_hh, grad.w_hh_reverse)};
  float* db[] = {of(grad.b_ih, grad.b_ih_reverse), of(grad.b_hh, grad.b_hh_reverse)};
  float* const dg[] = {d.d_input_gates, d.d_hidden_gates};
  const Index widths[] = {call.features, call.units};
  Range rows = {0, gates(call) * call.units}, columns[] = {{0, widths[0]}, {0, widths[1]}};
  // Every task has to prepare all of the operand that is not divided, so that is the smaller.
  if (rows.end >= call.features) {
    rows = range_of(task.share, rows.end, kGroup);
  } else {
    for (int w = 0; w < 2; ++w) {
      columns[w] = range_of(task.share, widths[w], kGroup);
      if (!size(columns[w])) dw[w] = nullptr;
      if (task.share.part) db[w] = nullptr;
    }
  }
  if (!size(rows)) return;

  const Index first = call.schedule.offsets[window.begin], end = call.schedule.offsets[window.end];
  const Index depth = even_depth(end - first, kMaxDepth);
  const Matrix transposed = row_major(task.transposed, padded_stride(kMaxDepth));
  for (Index token = first; token < end; token += depth) {
    const Index tokens = min(depth, end - token);
    const bool starts = token == first && window.end == call.schedule.steps;
    PackedB b[2] = {};
    if (dw[0]) b[0] = pack_input(call, task, window.begin, token, tokens, columns[0]);
    if (dw[1]) {
      float* const h = saved_row(call, task.direction, token) + saved_h(call) + columns[1].begin;
      const Index stride = saved_floats(call);
      b[1] = pack_and_quantize_rows(task.inputs[1], tokens, size(columns[1]), [=](Index k) {
        return TypedPointer{h + k * stride, kFloat32};
      });
    }

    for (Index top = rows.begin; top < rows.end; top += kMaxRows) {
      const Index count = min(kMaxRows, rows.end - top);
      OperandA a = {};
      for (int w = 0; w < 2; ++w) {
        const Matrix from =
            row_major(dg[w] + (token - first) * gate_stride(call) + top, gate_stride(call));
        const bool same_a = w && dw[0] && dg[0] == dg[1] &&
                            is_bfloat16(b[0].arithmetic) == is_bfloat16(b[1].arithmetic);
        if (dw[w] && !same_a) {
          a = transpose_a(b[w].arithmetic, transposed, from, tokens, count);
        }
        if (db[w]) add_column_sums(db[w] + top, starts, from, tokens, count);
        if (!dw[w]) continue;
        gemm(row_major(dw[w] + top * widths[w] + columns[w].begin, widths[w]),
             starts ? kOverwrite : kAccumulate, prepare_a(a, count, b[w], task.operand, kFinite),
             b[w], {0, b[w].n});
      }
    }
  }
}

// Calls body(step, rank) on some of a window's tokens.
template <class Body>
SASE_INLINE void each_token(const Call& call, Range window, Range rows, Body body) {
  const Index* offsets = call.schedule.offsets;
  for (Index row = rows.begin, step = window.begin; row < rows.end; ++row) {
    const Index token = offsets[window.begin] + row;
    while (token >= offsets[step + 1]) ++step;
    body(step, token - offsets[step]);
  }
}

SASE_INLINE Index tokens_in(const Call& call, Range window) {
  return window_row(call, window, window.end, 0);
}

// When the other direction reaches a token. Backward takes the windows from the last step down.
enum class Other { kEarlier, kInThisWindow, kLaterOrNever };

SASE_INLINE Other other_direction(const Call& call, Range window, Index step, Index rank) {
  const Index its_step = call.schedule.lengths[rank] - 1 - step;
  if (call.directions == 1 || its_step < window.begin) return Other::kLaterOrNever;
  return its_step < window.end ? Other::kInThisWindow : Other::kEarlier;
}

// Some columns of a token in a direction's dx, into x's gradient or on top of it.
SASE_INLINE void write_token(const Call& call, Index direction, Range window, Index step,
                             Index rank, Range columns, bool adds) {
  const TypedPointer to =
      token_of(call, call.grad.x, call.input_dtype, direction, step, rank) + columns.begin;
  float* const from = call.direction[direction].dx + columns.begin +
                      window_row(call, window, step, rank) * padded_stride(call.features);
  if (adds) {
    each_vector(to, 1, size(columns),
                [=](Index j, Vec x) SASE_INLINED { store(from + j, load(from + j) + x); });
  }
  convert(to, {from, kFloat32}, size(columns));
}

// A task writes its own part of dx, which is in its cache. Of the two directions, the second to
// reach a token adds to it. Tokens that both reach in this window wait for join_input_gradients.
inline void input_gradient(const Call& call, const GradientTask& task, Range window) {
  const Direction& d = call.direction[task.direction];
  Range rows = {0, tokens_in(call, window)}, columns = {0, call.features};
  if (size(rows) >= kMrMultiple * task.share.parts) {
    rows = range_of(task.share, rows.end, kMr);
  } else {
    columns = range_of(task.share, columns.end, kGroup);
  }
  if (!size(columns)) return;
  const Index stride = padded_stride(call.features);
  bool downwards = true;
  for (Index top = rows.begin; top < rows.end; top += kMaxRows) {
    const Index count = min(kMaxRows, rows.end - top);
    const Matrix dx = row_major(d.dx + top * stride, stride);
    times_weight(dx, kOverwrite, {d.d_input_gates + top * gate_stride(call), gate_stride(call), 1},
                 count, d.w_ih, columns, task.operand, downwards);
  }
  each_token(call, window, rows, [&](Index step, Index rank) SASE_INLINED {
    const Other other = other_direction(call, window, step, rank);
    if (other == Other::kInThisWindow) return;
    write_token(call, task.direction, window, step, rank, columns, other == Other::kEarlier);
  });
}

// For a share of the sequences. Each dx is read in address order, since it may lie in another
// core's cache.
inline void join_input_gradients(const Call& call, Range window, ThreadShare share) {
  for (Index direction = 0; direction < 2; ++direction) {
    for (Index step = window.begin; step < window.end; ++step) {
      for (Index rank = share.part; rank < running(call.schedule, step); rank += share.parts) {
        if (other_direction(call, window, step, rank) != Other::kInThisWindow) continue;
        write_token(call, direction, window, step, rank, {0, call.features}, direction == 1);
      }
    }
  }
}

// If x is projected already, each direction has its own columns, which get dG.
inline void projection_gradient(const Call& call, const GradientTask& task, Range window) {
  float* const dg = call.direction[task.direction].d_input_gates;
  const Range rows = range_of(task.share, tokens_in(call, window), 1);
  const Range columns = input_columns(call, task.direction);
  each_token(call, window, rows, [&](Index step, Index rank) SASE_INLINED {
    const Index row = window_row(call, window, step, rank);
    const TypedPointer to =
        token_of(call, call.grad.x, call.input_dtype, task.direction, step, rank);
    convert(to + columns.begin, {dg + row * gate_stride(call), kFloat32}, size(columns));
  });
}

inline void window_gradients(const Call& call, const GradientTask& task, Range window) {
  if (call.grad.x.data)
    (is_projected(call) ? projection_gradient : input_gradient)(call, task, window);
  weight_gradients(call, task, window);
}

}  // namespace
}  // namespace sase::recurrent
