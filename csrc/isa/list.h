// Every instruction set, slowest first. The build, the dispatcher and the tests all go by this
// list.
#pragma once

#include "terms/kernel.h"

// X(name, compiler flags for isa/name.cpp, whether the CPU at hand runs it)
#if defined(__x86_64__) && !defined(SASE_GENERIC_ONLY)
#define SASE_CPU(feature) __builtin_cpu_supports(feature)
// Every CPU with AVX2 and FMA also has F16C.
#define SASE_INSTRUCTION_SETS(X)                                      \
  X(generic, "", true)                                                \
  X(avx2, "-mavx2 -mfma -mf16c", SASE_CPU("avx2") && SASE_CPU("fma")) \
  X(avx512, "-mavx512f -mavx512bw -mavx512vl -mfma", SASE_CPU("avx512bw") && SASE_CPU("avx512vl"))
#else
#define SASE_INSTRUCTION_SETS(X) X(generic, "", true)
#endif

namespace sase::isa {

#define SASE_DECLARE(name, flags, runs_here) extern const Kernel name;
SASE_INSTRUCTION_SETS(SASE_DECLARE)
#undef SASE_DECLARE

}  // namespace sase::isa
