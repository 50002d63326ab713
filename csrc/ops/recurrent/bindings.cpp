#include "ops/recurrent/driver/driver.h"
#include "python/passes.h"

namespace sase::recurrent {
namespace {

// Python's tensors are time-major, as torch's layers have them.
template <class Record>
Record from_time_major(py::handle tuple, Tokens Record::* tokens) {
  Record record = from_tuple<Record>(tuple);
  std::swap((record.*tokens).batch_stride, (record.*tokens).token_stride);
  return record;
}

Call make_call(py::handle settings, py::handle inputs, py::handle outputs) {
  Call call{};
  static_cast<Settings&>(call) = from_tuple<Settings>(settings);
  call.in = from_time_major(inputs, &Inputs::x);
  call.out = from_time_major(outputs, &Outputs::output);
  return call;
}

void run_forward(py::handle settings, py::handle inputs, py::handle outputs, Index threads) {
  run_without_gil(forward, &Kernels::recurrent, make_call(settings, inputs, outputs), threads);
}

void run_backward(py::handle settings, py::handle inputs, py::handle outputs, py::handle grad_out,
                  py::handle gradients, Index threads) {
  Call call = make_call(settings, inputs, outputs);
  call.grad_out = from_time_major(grad_out, &Outputs::output);
  call.grad = from_time_major(gradients, &Inputs::x);
  run_without_gil(backward, &Kernels::recurrent, call, threads);
}

}  // namespace

void bind(py::module_& module) {
  module.def("recurrent_forward", run_forward);
  module.def("recurrent_backward", run_backward);
  declare_record<Settings>(module, "RecurrentSettings");
  declare_record<Inputs>(module, "RecurrentInputs");
  declare_record<Outputs>(module, "RecurrentOutputs");
}

}  // namespace sase::recurrent
