// The arithmetic of a call's products, and its weights in the forms that it takes.
#pragma once

#include "ops/pool/kernel.h"
#include "platform/memory.h"
#include "platform/threads.h"

namespace sase::pool {

// Points the call at casts of its float32 weights and biases, if it asks for that.
void cast_parameters(const Kernel& kernel, Call& call, Workspace& workspace, Index threads);

// Forward and backward must agree, so this rests on sizes and real tokens, and not on threads.
void choose_arithmetic(FastestArithmetic fastest, Call& call, Index tokens);

// Points the call at float32 copies of 16-bit biases, and of weights where the GEMM needs that or
// gains by it.
void widen_parameters(const Kernel& kernel, Call& call, Index tokens, Workspace& workspace,
                      Index threads);

// Fills call.int16, on `working` of torch's `pool` threads. In backward, pack_weights finishes
// it.
void quantize_weights(const Kernel& kernel, Call& call, bool projects, Workspace& workspace,
                      Threads threads);

}  // namespace sase::pool
