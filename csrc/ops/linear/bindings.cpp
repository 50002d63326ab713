#include "ops/linear/driver/driver.h"
#include "python/passes.h"

namespace sase::linear {
namespace {

Call make_call(py::handle settings, py::handle inputs, py::handle outputs) {
  Call call{};
  static_cast<Settings&>(call) = from_tuple<Settings>(settings);
  call.in = from_tuple<Inputs>(inputs);
  call.out = from_tuple<Outputs>(outputs);
  return call;
}

void forward(py::handle settings, py::handle inputs, py::handle outputs, Index threads) {
  run_without_gil(run_forward, &Kernels::linear, make_call(settings, inputs, outputs), threads);
}

void backward(py::handle settings, py::handle inputs, py::handle outputs, py::handle grad_out,
              py::handle gradients, Index threads) {
  Call call = make_call(settings, inputs, outputs);
  call.grad_out = from_tuple<Outputs>(grad_out);
  call.grad = from_tuple<Inputs>(gradients);
  run_without_gil(run_backward, &Kernels::linear, call, threads);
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
