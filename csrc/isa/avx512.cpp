#define SASE_VECTOR_BYTES 64

#include "isa/entry_points.h"

const sase::Kernels sase::isa::avx512 = sase::kEntryPoints;
