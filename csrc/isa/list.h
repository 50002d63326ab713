// Every instruction set, slowest first. The build, the dispatcher and the tests all go by this
// list.
#pragma once

#include "gemm/standalone_args.h"
#include "ops/linear/kernel.h"
#include "ops/pool/kernel.h"
#include "ops/recurrent/kernel.h"

// X(name, compiler flags for isa/name.cpp, whether `cpu` runs it, then its FastestArithmetic)
// Without VNNI, int16 gains only where its two instructions do not share a pipe.
// clang-format off
#if defined(__x86_64__) && !defined(SASE_GENERIC_ONLY)
#define SASE_INSTRUCTION_SETS(X)                                                                 \
  X(generic, "", true, kFloat32Fma, kFloat32Fma)                                                 \
  X(avx2, "-mavx2 -mfma -mf16c", cpu.avx2,                                                       \
    cpu.avx_vnni ? kInt16Vnni : cpu.fast_vpmaddwd ? kInt16Madd : kFloat32Fma, kFloat32Fma)       \
  X(avx512, "-mavx512f -mavx512bw -mavx512vl -mfma", cpu.avx512,                                 \
    cpu.avx512_vnni ? kInt16Vnni : kFloat32Fma, cpu.fast_vdpbf16ps ? kBFloat16Dot : kFloat32Fma)
#else
#define SASE_INSTRUCTION_SETS(X) X(generic, "", true, kFloat32Fma, kFloat32Fma)
#endif
// clang-format on

namespace sase {

// All that is compiled once for each instruction set.
struct Kernels {
  StandaloneGemm gemm;
  pool::Kernel pool;
  recurrent::Kernel recurrent;
  linear::Kernel linear;
};

namespace isa {

#define SASE_DECLARE(name, ...) extern const Kernels name;
SASE_INSTRUCTION_SETS(SASE_DECLARE)
#undef SASE_DECLARE

}  // namespace isa
}  // namespace sase
