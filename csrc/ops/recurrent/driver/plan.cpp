#include "ops/recurrent/driver/plan.h"

#include "platform/cpu.h"

namespace sase::recurrent {
namespace {

// Costs, as the multiply-adds that take as long.
constexpr double kCellWork = 100;  // of one unit's activations
constexpr double kStepWork = 6e3;  // of a step's calls and latencies
constexpr double kMeetWork = 4e4;  // of the threads' meeting after a step
constexpr double kShareWork = 24;  // of reading a float that another thread wrote
constexpr double kWakeWork = 4e5;  // of waking the threads

// Of reading a float32 weight, from each level of memory.
constexpr double kFromL2 = 2.5, kFromL3 = 5, kFromMemory = 10;
constexpr double kUsableL2 = 0.7;        // the gates and the other weight take the rest
constexpr double kUsableL3Bytes = 14e6;  // other programs share it, whatever its size

constexpr Index kMaxTokensInPlace = 12, kMaxStepsInPlace = 32;

// How long a team takes over its steps. Threads that share the units exchange the product's A:
// h in forward, and all the gates' gradients in backward.
double team_work(const Call& call, const PackedB& w_hh, Index batch_parts, Index unit_parts,
                 Index directions_at_once) {
  const Schedule& schedule = call.schedule;
  const double steps = schedule.steps;
  // Of the first part, which has the longest sequence.
  const double even = double(real_tokens(schedule)) / batch_parts;
  const double tokens = std::max(steps, even + steps * (batch_parts - 1) / batch_parts / 4);
  const double units = ceil_div(ceil_div(call.units, kGroup), unit_parts) * kGroup;
  const double words = gates(call) * units * call.units / (w_hh.arithmetic == kFloat32Fma ? 1 : 2);
  const double in_use = 4 * words * unit_parts * directions_at_once;
  // Each step starts with the weights that the last one left in L2.
  const double in_l2 = std::min(1., kUsableL2 * cpu_features().l2_bytes / (4 * words));
  const double beyond = in_use <= kUsableL3Bytes ? kFromL3 : kFromMemory;
  const double reading = steps * words * (in_l2 * kFromL2 + (1 - in_l2) * beyond);
  // Cells run on whole groups of units, and the projection on the real ones.
  const double projection = std::min<double>(units, call.units) * gates(call) * call.features;
  const double meeting = steps * kMeetWork + tokens * w_hh.k * kShareWork;
  return std::max(tokens * words, reading) + 0.25 * std::min(tokens * words, reading) +
         tokens * (projection + units * kCellWork) + steps * kStepWork +
         (unit_parts > 1 ? meeting : 0);
}

// Of one direction's packed weights.
double packed_words(const Direction& d) {
  const auto words = [](const PackedB& b) {
    return b.words ? double(b.k) * b.n / (b.arithmetic == kFloat32Fma ? 1 : 2) : 0;
  };
  return words(d.w_ih.packed) + words(d.w_hh.packed);
}

}  // namespace

bool repays_packing(const Call& call, Index tokens) {
  return tokens > kMaxTokensInPlace || call.always_int16 || call.always_bfloat16;
}

bool steps_repay_packing(const Call& call) {
  return call.sequences > 2 || call.schedule.steps > kMaxStepsInPlace || call.always_int16 ||
         call.always_bfloat16;
}

Arithmetic choose_arithmetic(FastestArithmetic fastest, const Call& call, Index tokens, Index k,
                             Index n) {
  if (!repays_packing(call, tokens)) return kFloat32Fma;
  return choose_arithmetic(fastest, precision_of(call), tokens, k, n);
}

Threads share_steps(Call& call, const PackedB& w_hh, Index threads) {
  const Index groups = ceil_div(call.units, kGroup), sequences = max(call.sequences, 1);
  if (call.batch_parts) {
    call.batch_parts = min(call.batch_parts, sequences);
    call.unit_parts = min(call.unit_parts, groups);
    return {threads, threads};
  }
  call.batch_parts = call.unit_parts = 1;
  double least = call.directions * team_work(call, w_hh, 1, 1, 1) - kWakeWork;
  Index working = 1;
  for (Index unit_parts = 1; unit_parts <= min(threads, groups); ++unit_parts) {
    const Index at_once = threads / unit_parts;  // teams
    // The directions either run side by side, or one after the other.
    for (Index teams : {max(at_once / call.directions, 1), at_once}) {
      const Index batch_parts = min(teams, sequences);
      const Index turns = ceil_div(call.directions * batch_parts, at_once);
      // Threads pack columns of one direction's weights. One that runs other columns or both
      // directions finds about half of them in others' caches.
      const double fetched =
          batch_parts > 1 || turns > 1 ? packed_words(call.direction[0]) / unit_parts / 2 : 0;
      const double work = turns * (fetched * kShareWork +
                                   team_work(call, w_hh, batch_parts, unit_parts,
                                             min(call.directions, ceil_div(at_once, batch_parts))));
      if (work >= least || threads == 1) continue;
      least = work;
      call.batch_parts = batch_parts, call.unit_parts = unit_parts;
      working = threads;
    }
  }
  return {threads, working};
}

}  // namespace sase::recurrent
