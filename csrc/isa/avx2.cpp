#define SASE_VECTOR_BYTES 32

#include "isa/list.h"
#include "sweep/entry_points.h"

const sase::Kernel sase::isa::avx2 = sase::kEntryPoints;
