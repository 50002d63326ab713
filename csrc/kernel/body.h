// The kernel, compiled once per instruction set. All of it is in an anonymous namespace and uses
// no library templates, so that no code is shared between the copies.
#pragma once

#include "backward.h"
#include "forward.h"

namespace sase {

const Kernel SASE_KERNEL = {forward, turn_weights, backward, fma_loop};

}  // namespace sase
