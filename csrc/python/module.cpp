// The Python module: the parts' own bindings, and what they share.
#include <cstdlib>
#include <map>

#include "platform/memory.h"
#include "platform/openmp.h"
#include "python/passes.h"

namespace sase {
void bind_gemm(py::module_& module);
void bind_signature(py::module_& module);
namespace pool {
void bind(py::module_& module);
}
namespace recurrent {
void bind(py::module_& module);
}
namespace linear {
void bind(py::module_& module);
}

const InstructionSet& active_instruction_set() {
#ifdef Py_GIL_DISABLED  // getenv could then crash, beside a thread that sets any variable
  const py::object forced = py::handle(python_names.environment).attr("get")("SASE_FAST_ISA", "");
  return instruction_set_named(forced.cast<std::string>());
#else
  const char* forced = std::getenv("SASE_FAST_ISA");
  return instruction_set_named(forced ? forced : "");
#endif
}

}  // namespace sase

// Calls share nothing that changes but the atomic int16_counts. Each thread has its own Workspace.
PYBIND11_MODULE(_C, module, py::mod_gil_not_used()) {
  using namespace sase;
  look_up_names();
  module.attr("FIELDS") = py::dict();
  module.attr("DTYPES") = std::map<std::string, Index>{
      {"torch.float32", kFloat32}, {"torch.bfloat16", kBFloat16}, {"torch.float16", kFloat16}};
  bind_gemm(module);
  bind_signature(module);
  pool::bind(module);
  recurrent::bind(module);
  linear::bind(module);

  module.def("instruction_set", [] { return active_instruction_set().name; });
  module.def("instruction_sets", instruction_set_names);
  module.def("prefer_huge_pages", [](std::uintptr_t address, Index bytes) {
    prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
  module.def("release_scratch", Workspace::release);
  module.def("shares_torch_threads", shares_torch_threads);
}
