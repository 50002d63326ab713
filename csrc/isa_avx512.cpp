#define SASE_VECTOR_BYTES 64
#define SASE_KERNEL kAvx512
#include "kernel/body.h"
