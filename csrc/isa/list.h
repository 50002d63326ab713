// Every instruction set, slowest first. The build, the dispatcher and the tests all go by this
// list.
#pragma once

#include "terms/kernel.h"

// X(name, compiler flags for isa/name.cpp, whether the CPU at hand runs it, its fastest product)
#if defined(__x86_64__) && !defined(SASE_GENERIC_ONLY)
#include <cpuid.h>

#define SASE_CPU(feature) __builtin_cpu_supports(feature)
// Every CPU with AVX2 and FMA also has F16C.
#define SASE_INSTRUCTION_SETS(X)                                                                   \
  X(generic, "", true, kFloat32Product)                                                            \
  X(avx2, "-mavx2 -mfma -mf16c", SASE_CPU("avx2") && SASE_CPU("fma"), isa::fastest_in_256_bits())  \
  X(avx512, "-mavx512f -mavx512bw -mavx512vl -mfma", SASE_CPU("avx512bw") && SASE_CPU("avx512vl"), \
    SASE_CPU("avx512vnni") ? kVnniProduct : kFloat32Product)

namespace sase::isa {

// Without VNNI, integers gain only where their two instructions have pipes of their own, as from
// Zen 3 on. VPCLMULQDQ came with that generation.
static inline ProductKind fastest_in_256_bits() {
  unsigned a = 0, b, c, d;
  __get_cpuid_count(7, 1, &a, &b, &c, &d);
  const bool avx_vnni = a >> 4 & 1;  // which older compilers cannot ask for by name
  return avx_vnni ? kVnniProduct : SASE_CPU("vpclmulqdq") ? kPairsProduct : kFloat32Product;
}

}  // namespace sase::isa
#else
#define SASE_INSTRUCTION_SETS(X) X(generic, "", true, kFloat32Product)
#endif

namespace sase::isa {

#define SASE_DECLARE(name, ...) extern const Kernel name;
SASE_INSTRUCTION_SETS(SASE_DECLARE)
#undef SASE_DECLARE

}  // namespace sase::isa
