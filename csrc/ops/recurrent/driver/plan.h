// Choosing how threads share a layer's steps, and how each weight is multiplied.
#pragma once

#include "ops/recurrent/kernel.h"
#include "platform/threads.h"

namespace sase::recurrent {

// For the products of `tokens` rows with [k, n], which is packed once for them.
Arithmetic choose_arithmetic(FastestArithmetic fastest, const Call& call, Index tokens, Index k,
                             Index n);

// Whether those products repay packing the weight.
bool repays_packing(const Call& call, Index tokens);

// Whether forward's steps repay packing W_hh. With a row or two, dot products are nearly as fast.
bool steps_repay_packing(const Call& call);

// Sets the call's batch_parts and unit_parts, and returns the threads to wake.
Threads share_steps(Call& call, const PackedB& w_hh, Index threads);

}  // namespace sase::recurrent
