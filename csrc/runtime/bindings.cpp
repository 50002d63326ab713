// The Python module. It takes addresses, not tensors, so one build serves every torch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <numeric>

#include "runtime/dispatch.h"
#include "runtime/driver.h"
#include "runtime/memory.h"
#include "runtime/threads.h"

namespace py = pybind11;

namespace sase {
namespace {

template <void (*Pass)(const Kernel&, const Call&, Index)>
void run(const std::vector<Index>& sizes, const std::vector<std::uintptr_t>& addresses,
         Index threads) {
  const Kernel& kernel = active_kernel();  // reads the environment, so it needs the GIL
  const py::gil_scoped_release released;
  Pass(kernel, make_call(sizes, addresses), threads);
}

double fma_loop(Index steps, Index threads) {
  const Kernel& kernel = active_kernel();
  const py::gil_scoped_release released;
  std::vector<double> flops(threads);
  parallel_for(threads, threads, [&](Index task, Index) { flops[task] = kernel.fma_loop(steps); });
  return std::accumulate(flops.begin(), flops.end(), 0.0);
}

}  // namespace
}  // namespace sase

PYBIND11_MODULE(_C, module) {
  module.def("forward", sase::run<sase::forward>);
  module.def("backward", sase::run<sase::backward>);
  module.def("fma_loop", sase::fma_loop);
  module.def("instruction_set", sase::instruction_set);
  module.def("instruction_sets", sase::instruction_sets);
  module.def("release_scratch", sase::release_scratch);
  module.def("shares_torch_threads", sase::shares_torch_threads);
}
