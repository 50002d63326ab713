#include "ops/recurrent/driver/driver.h"
#include "ops/recurrent/driver/pass.h"

namespace sase::recurrent {

void forward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads) {
  Pass pass(Pass::kForward, kernel, fastest, call, threads);
  const Index tokens = real_tokens(call.schedule), rows = min(kMaxRows, tokens);
  float *input_gates = nullptr, *hidden_gates = nullptr;
  for (Task& task : pass.tasks) {
    if (task.units.begin == 0) {
      input_gates = pass.workspace.take(rows * gate_stride(call));
      hidden_gates = pass.workspace.take(min(rows, call.sequences) * gate_stride(call));
    }
    task.x = pass.workspace.take(rows * padded_stride(call.features));
    task.input_gates = input_gates, task.hidden_gates = hidden_gates;
  }
  prefer_huge_pages(call.out.saved, call.directions * tokens * saved_floats(call) * sizeof(float));
  prepare_to_write(call, call.out.output, call.output_dtype, call.directions * call.units, threads);

  pass.read_states(call.in.h0, call.in.c0);
  pass.each_round(call.schedule.steps,
                  [&](Task& task, Index step) { kernel.forward_step(call, task, step); });
  pass.write_states(call.out.hn, call.out.cn);
}

}  // namespace sase::recurrent
