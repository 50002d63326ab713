// What forward and backward both set up: the schedule, the plan, the weights, the states, the
// tasks.
#pragma once

#include <vector>

#include "ops/recurrent/driver/plan.h"
#include "ops/recurrent/driver/schedule.h"
#include "platform/memory.h"

namespace sase::recurrent {

class Pass {
 public:
  enum Kind { kForward, kBackward };

  // Completes `call`, which has to outlive it, and packs the weights.
  Pass(Kind kind, const Kernel& kernel, FastestArithmetic fastest, Call& call, Index threads);

  // Room for a B [k, n] in that arithmetic.
  PackedB take_packed(Arithmetic arithmetic, Index k, Index n);

  // Between the directions' states and tensors [D, B, units]. A null tensor stands for zeros, or is
  // not written.
  void read_states(TypedPointer h, TypedPointer c);
  void write_states(TypedPointer h, TypedPointer c);

  // Calls body(task, round) on every task. A team's tasks differ only in their units.
  template <class Body>
  void each_round(Index rounds, Body body) {
    const Index parts = call_.unit_parts;
    parallel_rounds(
        Index(tasks.size()) / parts, parts, rounds, threads,
        [&](Index team, Index part, Index round) { body(tasks[team * parts + part], round); });
  }

  Workspace workspace;
  Threads threads;
  std::vector<Task> tasks;

 private:
  void prepare_weights(FastestArithmetic fastest);
  template <class Body>
  void each_state(Body body);

  const Kind kind_;
  const Kernel& kernel_;
  Call& call_;
  const Ranking ranking_;
};

}  // namespace sase::recurrent
