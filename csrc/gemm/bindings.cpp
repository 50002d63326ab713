#include <numeric>

#include "platform/memory.h"
#include "platform/threads.h"
#include "python/passes.h"

namespace sase {
namespace {

const char* const kArithmeticNames[] = {"float32", "int16", "int16 with VNNI",
                                        "bfloat16 with AVX512-BF16", "bfloat16, modelled"};

void run_gemm(py::handle tuple) {
  const auto args = from_tuple<GemmArgs>(tuple);
  std::vector<const std::uint16_t*> rows(args.k);
  Workspace workspace;
  const GemmBuffers buffers = {workspace.take(panel_floats(args.k, args.n)),
                               workspace.take(kGemmScratchFloats),
                               workspace.take(int16_matrix_floats(args.m, args.k)),
                               workspace.take(int16_matrix_floats(args.n, args.k)),
                               rows.data(),
                               {workspace.take(args.k), workspace.take(args.k)}};
  active_instruction_set().kernels->gemm.run(args, buffers);
}

double peak_loop(Index steps, Index threads, bool bfloat16) {
  const InstructionSet& isa = active_instruction_set();
  const StandaloneGemm& kernel = isa.kernels->gemm;
  const auto loop =
      bfloat16 && is_bfloat16(isa.fastest.bfloat16) ? kernel.bfloat16_peak : kernel.float32_peak;
  const py::gil_scoped_release released;
  std::vector<double> flops(threads);
  parallel_for(threads, {threads, threads}, [&](Index task, Index) { flops[task] = loop(steps); });
  return std::accumulate(flops.begin(), flops.end(), 0.0);
}

std::pair<Index, Index> take_int16_counts() {
  return {__atomic_exchange_n(&int16_counts.quantized, 0, __ATOMIC_RELAXED),
          __atomic_exchange_n(&int16_counts.float32, 0, __ATOMIC_RELAXED)};
}

}  // namespace

void bind_gemm(py::module_& module) {
  module.def("gemm", run_gemm);
  module.attr("GEMM_FIELDS") = field_names<GemmArgs>();
  module.attr("ARITHMETICS") =
      std::vector(std::begin(kArithmeticNames), std::end(kArithmeticNames));
  module.def("tf32_arithmetic",
             [] { return kArithmeticNames[active_instruction_set().fastest.tf32]; });
  module.def("bfloat16_arithmetic",
             [] { return kArithmeticNames[active_instruction_set().fastest.bfloat16]; });
  module.def("take_int16_counts", take_int16_counts);
  module.def("peak_loop", peak_loop);
}

}  // namespace sase
