// One step of forward.
#pragma once

#include "ops/recurrent/stages/weights.h"

namespace sase::recurrent {
namespace {

// A task's units of one token's projection, from torch's order of gates into forward's.
inline void read_projection(float* to, const Call& call, const Task& task, TypedPointer token) {
  const Index count = gates(call), units = call.units;
  with_dtype(token.dtype, [&](auto type) SASE_INLINED {
    using Type = decltype(type);
    const auto* from = static_cast<const typename Type::Element*>(token.data);
    for (Index gate = 0; gate < count; ++gate, from += units) {
      for (Index unit = task.units.begin; unit < task.units.end; unit += kLanes) {
        write_lanes<Float32>(to + interleaved(unit, gate, count, group_width(call, unit)),
                             read_lanes<Type>(from + unit, 1, units - unit), units - unit);
      }
    }
  });
}

// x W_ihᵀ for a task's rows from `top` on, and for as many later steps as fit. A small batch then
// reads that weight once for many steps.
inline void project(const Call& call, Task& task, Index step, Index top) {
  const Index stride = padded_stride(call.features);
  const Range own = input_columns(call, task.direction);
  Index count = 0;
  for (; step < call.schedule.steps; ++step, top = 0) {
    const Index rows = min(rows_at(call, task, step) - top, kMaxRows);
    if (rows == 0 || count + rows > kMaxRows) break;
    const auto token = [&](Index row) SASE_INLINED {
      const Index rank = rank_of(call, task, row);
      return token_of(call, call.in.x, call.input_dtype, task.direction, step, rank) + own.begin;
    };
    for (Index row = top; row < top + rows; ++row, ++count) {
      if (row + 2 < top + rows) prefetch(token(row + 2), size(own));
      if (is_projected(call)) {
        read_projection(task.input_gates + count * gate_stride(call), call, task, token(row));
      } else {
        read_input(task.x + count * stride, call, task.direction, step, rank_of(call, task, row));
      }
    }
  }
  task.projected = {0, count};
  if (is_projected(call)) return;
  bool downwards = true;
  times_transposed(call, task, task.input_gates, {task.x, stride, 1}, count,
                   call.direction[task.direction].w_ih, downwards);
}

template <class Cell, bool Saves>
void forward_cells(const Call& call, const Task& task, Index step, Range rows) {
  const Direction& d = call.direction[task.direction];
  const float *const b_ih = d.b_ih, *const b_hh = d.b_hh;
  const Range units = task.units;
  const Index first_state = state_row(call, task.batch_part), h_in_saved = saved_h(call);
  const auto output = [&](Index rank) SASE_INLINED {
    return token_of(call, call.out.output, call.output_dtype, task.direction, step, rank) +
           (task.direction * call.units + units.begin);
  };
  prefetch(output(rank_of(call, task, rows.begin)), size(units));
  for (Index row = rows.begin; row < rows.end; ++row) {
    if (row + 1 < rows.end) prefetch(output(rank_of(call, task, row + 1)), size(units));
    const Index rank = rank_of(call, task, row), i = row - rows.begin;
    const float* from_x = task.input_gates + (task.projected.begin + i) * gate_stride(call);
    const float* from_h = task.hidden_gates + i * gate_stride(call);
    const Index at = (first_state + row) * state_stride(call);
    float *const h_before = d.h[step % 2] + at, *const h = d.h[1 - step % 2] + at;
    float* const c = Cell::kHasC ? d.c + at : nullptr;
    float* const saved =
        Saves ? saved_row(call, task.direction, call.schedule.offsets[step] + rank) : nullptr;

    each_units(units, [&](auto some) SASE_INLINED {
      using V = typename decltype(some)::V;
      const auto gate_of = [&](const float* product, const float* bias) SASE_INLINED {
        return [=](int gate) SASE_INLINED {
          return some.read_gate(product, gate, Cell::kGates) +
                 some.read_gate(bias, gate, Cell::kGates);
        };
      };
      State<V> state = {some.read(h_before), Cell::kHasC ? some.read(c) : V{}};
      if (Saves) some.write(state.h, saved + h_in_saved);
      Cell::forward(state, gate_of(from_x, b_ih), gate_of(from_h, b_hh),
                    [&](int k, const V& value) SASE_INLINED {
                      if (Saves) some.write(value, saved, k, Cell::kGates + 1);
                    });
      some.write(state.h, h);
      if (Cell::kHasC) some.write(state.c, c);
    });

    convert(output(rank), {h + units.begin, kFloat32}, size(units));
  }
}

inline void forward_step(const Call& call, Task& task, Index step) {
  const Direction& d = call.direction[task.direction];
  const auto cells = call.out.saved
                         ? call.lstm ? forward_cells<Lstm, true> : forward_cells<Gru, true>
                     : call.lstm ? forward_cells<Lstm, false>
                                 : forward_cells<Gru, false>;
  const Index all = rows_at(call, task, step), stride = state_stride(call);
  for (Index top = 0; top < all; top += kMaxRows) {
    const Range rows = {top, min(top + kMaxRows, all)};
    if (!size(task.projected)) project(call, task, step, top);
    const float* h = d.h[step % 2] + (state_row(call, task.batch_part) + top) * stride;
    SavedPrefetch saved(call, task, step, rows);
    times_transposed(call, task, task.hidden_gates, {h, stride, 1}, size(rows), d.w_hh,
                     task.downwards, &saved);
    cells(call, task, step, rows);
    task.projected.begin += size(rows);
  }
}

}  // namespace
}  // namespace sase::recurrent
