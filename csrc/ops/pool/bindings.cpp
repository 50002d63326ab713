#include "ops/pool/driver/driver.h"
#include "python/passes.h"

namespace sase::pool {
namespace {

Call make_call(py::handle settings, py::handle inputs, py::handle outputs) {
  Call call{};
  static_cast<KernelSettings&>(call) = from_tuple<KernelSettings>(settings);
  call.in = from_tuple<Inputs>(inputs);
  call.out = from_tuple<Outputs>(outputs);
  return call;
}

// Both return whether the partition was by outputs.
bool run_forward(py::handle settings, py::handle inputs, py::handle outputs, Index threads) {
  const Call call = make_call(settings, inputs, outputs);
  return run_without_gil(forward, &Kernels::pool, call, threads) == Partition::kByOutputs;
}

bool run_backward(py::handle settings, py::handle inputs, py::handle outputs, py::handle grad_out,
                  py::handle gradients, Index threads) {
  Call call = make_call(settings, inputs, outputs);
  call.grad_out = from_tuple<GradOutputs>(grad_out);
  call.grad = from_tuple<Gradients>(gradients);
  return run_without_gil(backward, &Kernels::pool, call, threads) == Partition::kByOutputs;
}

}  // namespace

void bind(py::module_& module) {
  module.def("pool_forward", run_forward);
  module.def("pool_backward", run_backward);
  declare_record<KernelSettings>(module, "KernelSettings");
  declare_record<Inputs>(module, "Inputs");
  declare_record<Outputs>(module, "Outputs");
  declare_record<GradOutputs>(module, "GradOutputs");
  declare_record<Gradients>(module, "Gradients");
}

}  // namespace sase::pool
