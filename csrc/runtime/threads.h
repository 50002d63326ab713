// Running tasks on torch's threads.
#pragma once

#include <functional>

#include "terms/call.h"

namespace sase {

// Calls body(task, worker) for each task, with worker below min(tasks, threads). Free workers take
// the next task, so a result must not depend on the worker. The body must not throw.
void parallel_for(Index tasks, Index threads, const std::function<void(Index, Index)>& body);

// False where each call has to start threads of its own.
bool shares_torch_threads();

}  // namespace sase
