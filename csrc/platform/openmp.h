// The OpenMP runtime that torch has loaded. Linking one could load a second, whose threads would
// fight torch's spinning ones, and which crashes on macOS.
#pragma once

#include "base/index.h"

namespace sase {

// False if torch has no such runtime, and in a forked child.
bool shares_torch_threads();

// A parallel region: calls body(data, thread, team_size) on up to `threads` of the runtime's.
using RegionBody = void (*)(void* data, Index thread, Index team_size);
void openmp_parallel(Index threads, RegionBody body, void* data);

}  // namespace sase
