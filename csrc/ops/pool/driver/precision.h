// Whether a call's large products take 16-bit integers, and its weights for them.
#pragma once

#include "ops/pool/kernel.h"
#include "platform/memory.h"
#include "platform/threads.h"

namespace sase::pool {

// Forward and backward must agree, so this rests on sizes and real tokens, and not on threads.
Arithmetic choose_arithmetic(FastestArithmetic fastest, const Call& call, Index tokens);

// Fills call.int16, on `working` of torch's `pool` threads. In backward, pack_weights finishes
// it.
void quantize_weights(const Kernel& kernel, Call& call, bool projects, Workspace& workspace,
                      Threads threads);

}  // namespace sase::pool
