// Choosing an instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "terms/kernel.h"

namespace sase {

// An instruction set, as this CPU runs it.
struct Cpu {
  std::string name;
  const Kernel* kernel;
  ProductKind fastest;
};

// Those that this build has and this CPU runs, slowest first.
std::vector<std::string> instruction_sets();

// The one that SASE_FAST_ISA names, or else the fastest. Throws if the CPU lacks it.
const Cpu& active_cpu();

}  // namespace sase
