// SSE2 on x86-64, NEON on aarch64. The tests widen it to run the AVX-512 tile on any machine.
#ifndef SASE_VECTOR_BYTES
#define SASE_VECTOR_BYTES 16
#endif

#include "isa/entry_points.h"

const sase::Kernels sase::isa::generic = sase::kEntryPoints;
