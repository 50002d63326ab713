// Backward takes the steps in windows, from the last. It keeps the gates' gradients of one window
// alone, so they stay in the caches, and their memory does not grow with the length.
#include <algorithm>

#include "ops/recurrent/driver/driver.h"
#include "ops/recurrent/driver/pass.h"

namespace sase::recurrent {
namespace {

constexpr Index kWindowFloats = 96 * 1024;  // of the gates' gradients, for each thread

// The most tokens of a window. It holds at least one step.
Index window_tokens(const Call& call, Index shares) {
  const Index products = max(1, kWindowFloats * shares / gate_stride(call) / kMaxDepth);
  return min(max(products * kMaxDepth, call.sequences), real_tokens(call.schedule));
}

void take_window(Workspace& workspace, Call& call, Index tokens) {
  // Transposing reads whole squares, from any row and any group of columns.
  const Index gate_floats = (tokens + kGroup) * gate_stride(call);
  for (Index direction = 0; direction < call.directions; ++direction) {
    Direction& d = call.direction[direction];
    d.d_input_gates = workspace.take(gate_floats);
    d.d_hidden_gates = call.lstm ? d.d_input_gates : workspace.take(gate_floats);
    if (call.grad.x.data) d.dx = workspace.take(tokens * padded_stride(call.features));
  }
}

// Each worker's buffers, with no share yet.
std::vector<GradientTask> take_gradient_tasks(Pass& pass, FastestArithmetic fastest,
                                              const Call& call, Index shares) {
  const Index depth = min(kMaxDepth, real_tokens(call.schedule));
  const Index rows = gates(call) * call.units;
  const auto packed = [&](Index width) {
    return pass.take_packed(choose_arithmetic(fastest, call, rows / shares, depth, width), depth,
                            width);
  };
  std::vector<GradientTask> tasks(pass.threads.working);
  for (GradientTask& task : tasks) {
    task.operand = pass.workspace.take(prepared_a_floats(kMaxRows, max(depth, rows)));
    task.x = pass.workspace.take(depth * padded_stride(call.features));
    task.transposed = pass.workspace.take(kMaxRows * padded_stride(kMaxDepth));
    task.inputs[0] = packed(call.features), task.inputs[1] = packed(call.units);
  }
  return tasks;
}

// The first window overwrites the weights' gradients. With no real token there is none.
void prepare_weight_gradients(const Call& call) {
  const Inputs& grad = call.grad;
  const auto prepare = [&](TypedPointer forward, TypedPointer reverse, Index width) {
    const Index count = gates(call) * call.units * width;
    for (void* data : {forward.data, reverse.data}) {
      prefer_huge_pages(data, count * sizeof(float));
      if (data && !call.schedule.steps) std::fill_n(static_cast<float*>(data), count, 0.f);
    }
  };
  prepare(grad.w_ih, grad.w_ih_reverse, call.features);
  prepare(grad.w_hh, grad.w_hh_reverse, call.units);
  prepare(grad.b_ih, grad.b_ih_reverse, 1);
  prepare(grad.b_hh, grad.b_hh_reverse, 1);
}

}  // namespace

void backward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads) {
  Pass pass(Pass::kBackward, kernel, fastest, call, threads);
  const Index working = pass.threads.working;
  const Index shares = working % call.directions ? working : working / call.directions;
  const Index capacity = window_tokens(call, shares);
  take_window(pass.workspace, call, capacity);
  const std::vector<GradientTask> workers = take_gradient_tasks(pass, fastest, call, shares);
  prepare_weight_gradients(call);
  const Index width = input_columns(call, call.directions - 1).end;
  if (call.grad.x.data) prepare_to_write(call, call.grad.x, call.input_dtype, width, threads);

  pass.read_states(call.grad_out.hn, call.grad_out.cn);
  const Index* offsets = call.schedule.offsets;
  for (Range window = {call.schedule.steps, 0}; (window.end = window.begin) > 0;) {
    window.begin =
        std::lower_bound(offsets, offsets + window.end, offsets[window.end] - capacity) - offsets;
    pass.each_round(size(window) + 1, [&](Task& task, Index round) {
      kernel.backward_round(call, task, window, round);
    });
    parallel_for(call.directions * shares, pass.threads, [&](Index i, Index worker) {
      GradientTask task = workers[worker];
      task.direction = i / shares, task.share = {i % shares, shares};
      kernel.window_gradients(call, task, window);
    });
    if (!call.grad.x.data || call.directions == 1 || is_projected(call)) continue;
    const Index parts = min(working, call.sequences);
    parallel_for(parts, pass.threads, [&](Index part, Index) {
      kernel.join_input_gradients(call, window, {part, parts});
    });
  }
  pass.write_states(call.grad.h0, call.grad.c0);
}

}  // namespace sase::recurrent
