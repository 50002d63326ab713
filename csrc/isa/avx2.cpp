#define SASE_VECTOR_BYTES 32

#include "isa/entry_points.h"

const sase::Kernels sase::isa::avx2 = sase::kEntryPoints;
