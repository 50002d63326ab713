// Running tasks on torch's threads.
#pragma once

#include <algorithm>
#include <functional>

#include "base/index.h"

namespace sase {

struct Threads {
  Index pool;     // torch's thread count
  Index working;  // how many of them take tasks
};

// Calls body(task, worker) for each task, with worker below min(tasks, working). Each worker starts
// with the task of its own number, and so finds its share of a weight in its cache on the next
// call. Free workers then take the next task, so a result must not depend on the worker. The body
// must not throw.
void parallel_for(Index tasks, Threads threads, const std::function<void(Index, Index)>& body);

// Calls body(begin, end) on ranges that cover [0, count); each item is `floats` of memory work.
template <class Body>
void parallel_ranges(Index count, Index floats, Index threads, Body body) {
  constexpr Index kMinFloats = 1 << 16;  // that pay for waking a thread
  const Index parts = std::clamp<Index>(count * floats / kMinFloats, 1, threads);
  parallel_for(parts, {threads, parts},
               [&](Index part, Index) { body(count * part / parts, count * (part + 1) / parts); });
}

// For work in rounds, each of which reads what the one before wrote. Calls body(team, part, round)
// for each of a team's parts, and ends a team's round before it begins the next. A part stays with
// one thread, unless that thread is late and another takes it over. So no thread waits for one that
// has not started or is waiting for a core.
void parallel_rounds(Index teams, Index parts, Index rounds, Threads threads,
                     const std::function<void(Index, Index, Index)>& body);

}  // namespace sase
