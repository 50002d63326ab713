// Choosing an instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "terms/kernel.h"

namespace sase {

// Those that this build has and this CPU runs, slowest first.
std::vector<std::string> instruction_sets();

// The one that SASE_FAST_ISA names, or else the fastest. Throws if the CPU lacks it.
std::string instruction_set();

const Kernel& active_kernel();

}  // namespace sase
