// Choosing an instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "isa/list.h"

namespace sase {

// One of the list, as this CPU runs it.
struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  FastestArithmetic fastest;
};

// Those that this build has and this CPU runs, slowest first.
std::vector<std::string> instruction_set_names();

// The fastest, if `forced` is empty. Throws if the CPU lacks it.
const InstructionSet& instruction_set_named(const std::string& forced);

}  // namespace sase
