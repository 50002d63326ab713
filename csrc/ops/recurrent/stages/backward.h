// The sequential part of backward: the gates' gradients dG, and dh = dG W_hh.
#pragma once

#include "ops/recurrent/stages/weights.h"

namespace sase::recurrent {
namespace {

// A token's row in the buffers of a window of steps.
SASE_INLINE Index window_row(const Call& call, Range window, Index step, Index rank) {
  return call.schedule.offsets[step] - call.schedule.offsets[window.begin] + rank;
}

template <class Cell>
void backward_cells(const Call& call, const Task& task, Range window, Index step) {
  const Direction& d = call.direction[task.direction];
  const Tokens& doutput = call.grad_out.output;
  const Range units = task.units;
  const Index first_state = state_row(call, task.batch_part), h_in_saved = saved_h(call);
  const Index gate_size = call.units;
  for (Index row = 0, rows = rows_at(call, task, step); row < rows; ++row) {
    const Index rank = rank_of(call, task, row), at = (first_state + row) * state_stride(call);
    float *const dh = d.h[0] + at, *const dc = Cell::kHasC ? d.c + at : nullptr;
    const float* saved = saved_row(call, task.direction, call.schedule.offsets[step] + rank);
    const Index gates_at = window_row(call, window, step, rank) * gate_stride(call);
    float *const to_x = d.d_input_gates + gates_at, *const to_h = d.d_hidden_gates + gates_at;

    if (doutput.data) {
      const Index first = (task.direction * call.units + units.begin) * doutput.feature_stride;
      const auto token = [&](Index of) SASE_INLINED {
        return token_of(call, doutput, call.output_dtype, task.direction, step, of) + first;
      };
      if (row + 1 < rows) prefetch(token(rank + call.batch_parts), size(units));
      each_vector(token(rank), doutput.feature_stride, size(units),
                  [&](Index j, Vec x) SASE_INLINED {
                    store(dh + units.begin + j, load(dh + units.begin + j) + x);
                  });
    }
    each_units(units, [&](auto some) SASE_INLINED {
      using V = typename decltype(some)::V;
      State<V> grad = {some.read(dh), Cell::kHasC ? some.read(dc) : V{}};
      Cell::backward(
          grad, [&](int k) SASE_INLINED { return some.read(saved, k, Cell::kGates + 1); },
          some.read(saved + h_in_saved),
          [&](int gate, const V& of_x, const V& of_h) SASE_INLINED {
            some.write_exactly(of_x, to_x + gate * gate_size);
            if (!Cell::kSameGradients) some.write_exactly(of_h, to_h + gate * gate_size);
          });
      some.write(grad.h, dh);
      if (Cell::kHasC) some.write(grad.c, dc);
    });
  }
}

inline void through_w_hh(const Call& call, Task& task, Range window, Index step) {
  const Direction& d = call.direction[task.direction];
  const Index all = rows_at(call, task, step), stride = gate_stride(call);
  for (Index top = 0; top < all; top += kMaxRows) {
    float* dh = d.h[0] + (state_row(call, task.batch_part) + top) * state_stride(call);
    const Index first = window_row(call, window, step, rank_of(call, task, top));
    const Range rows = {top, min(top + kMaxRows, all)};
    SavedPrefetch next(call, task, step - 1, step > 0 ? rows : Range{});
    times_weight(row_major(dh, state_stride(call)), kAccumulate,
                 {d.d_hidden_gates + first * stride, call.batch_parts * stride, 1}, size(rows),
                 d.w_hh, task.units, task.operand, task.downwards, &next);
  }
}

// A product needs every task's dG, and a cell needs only its own task's dh. So a round ends one
// step and begins the next, and a window has one more round than it has steps.
inline void backward_round(const Call& call, Task& task, Range window, Index round) {
  const Index step = window.end - round;
  if (step < window.end && (step > 0 || call.grad.h0)) through_w_hh(call, task, window, step);
  if (step == window.begin) return;
  (call.lstm ? backward_cells<Lstm> : backward_cells<Gru>)(call, task, window, step - 1);
}

}  // namespace
}  // namespace sase::recurrent
