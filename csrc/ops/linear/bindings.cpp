#include "isa/dispatch.h"
#include "ops/linear/driver/driver.h"
#include "python/records.h"

namespace sase::linear {
namespace {

Call make_call(py::handle settings, py::handle inputs, py::handle outputs) {
  Call call{};
  static_cast<Settings&>(call) = from_tuple<Settings>(settings);
  call.in = from_tuple<Inputs>(inputs);
  call.out = from_tuple<Outputs>(outputs);
  return call;
}

void run(decltype(run_forward) pass, const Call& call, Index threads) {
  const InstructionSet& isa = active_instruction_set();  // reads the environment, so needs the GIL
  const py::gil_scoped_release released;
  pass(isa.kernels->linear, isa.fastest, call, threads);
}

void forward(py::handle settings, py::handle inputs, py::handle outputs, Index threads) {
  run(run_forward, make_call(settings, inputs, outputs), threads);
}

void backward(py::handle settings, py::handle inputs, py::handle outputs, py::handle grad_out,
              py::handle gradients, Index threads) {
  Call call = make_call(settings, inputs, outputs);
  call.grad_out = from_tuple<Outputs>(grad_out);
  call.grad = from_tuple<Inputs>(gradients);
  run(run_backward, call, threads);
}

}  // namespace

void bind(py::module_& module) {
  module.def("linear_forward", forward);
  module.def("linear_backward", backward);
  declare_record<Settings>(module, "LinearSettings");
  declare_record<Inputs>(module, "LinearInputs");
  declare_record<Outputs>(module, "LinearOutputs");
}

}  // namespace sase::linear
