// The Python module: the parts' own bindings, and what they share.
#include <map>

#include "isa/dispatch.h"
#include "platform/memory.h"
#include "platform/threads.h"
#include "python/records.h"

namespace sase {
void bind_gemm(py::module_& module);
namespace pool {
void bind(py::module_& module);
}
namespace recurrent {
void bind(py::module_& module);
}
namespace linear {
void bind(py::module_& module);
}
}  // namespace sase

PYBIND11_MODULE(_C, module) {
  using namespace sase;
  module.attr("FIELDS") = py::dict();
  module.attr("DTYPES") = std::map<std::string, Index>{
      {"torch.float32", kFloat32}, {"torch.bfloat16", kBFloat16}, {"torch.float16", kFloat16}};
  bind_gemm(module);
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
