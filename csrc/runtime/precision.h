// Whether a call's large products take 16-bit integers, and its weights for them.
#pragma once

#include "runtime/dispatch.h"
#include "runtime/memory.h"
#include "runtime/threads.h"

namespace sase {

// Forward and backward must agree, so this rests on sizes and real tokens, and not on threads.
Product choose_product(const Cpu& cpu, const Call& call, Index tokens);

// Fills call.rounded, on `working` of torch's `pool` threads. In backward, turn_weights finishes
// it.
void round_weights(const Kernel& kernel, Call& call, bool projects, Workspace& workspace,
                   Threads threads);

// What all calls have done since it was last taken, for the profiler and the tests.
Tally take_tally();

}  // namespace sase
