#define SASE_VECTOR_BYTES 32
#define SASE_KERNEL kAvx2
#include "kernel/body.h"
