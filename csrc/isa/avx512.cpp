#define SASE_VECTOR_BYTES 64

#include "isa/list.h"
#include "sweep/entry_points.h"

const sase::Kernel sase::isa::avx512 = sase::kEntryPoints;
