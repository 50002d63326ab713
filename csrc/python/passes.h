// Running an operation's pass on the active instruction set.
#pragma once

#include "isa/dispatch.h"
#include "python/records.h"

namespace sase {

// The one that SASE_FAST_ISA names, or else the fastest. Call it before releasing the GIL.
const InstructionSet& active_instruction_set();

// pass(kernel, fastest, call, threads), with that operation's kernel.
template <class Pass, class Kernel, class Call>
auto run_without_gil(Pass pass, Kernel Kernels::* kernel, const Call& call, Index threads) {
  const InstructionSet& isa = active_instruction_set();
  const py::gil_scoped_release released;
  return pass(isa.kernels->*kernel, isa.fastest, call, threads);
}

}  // namespace sase
