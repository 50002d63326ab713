#include "ops/pool/driver/precision.h"

#include "ops/pool/driver/plan.h"

namespace sase::pool {
namespace {

// What quantising costs, as the multiply-adds that repay it on VNNI. Measured, and given a margin.
constexpr Index kWorkPerWeight = 192;
constexpr Index kWorkPerFeature = 56, kWorkPerUnit = 32;  // of each token
constexpr Index kWithoutVnni = 3;                         // times as many
// With hops that take this many times the projection's work, no gain would be noticed.
constexpr Index kMaxHopWork = 2;

bool repays(Arithmetic arithmetic, const Call& call, Index tokens) {
  const Index weights = projection_work(call);
  if (arithmetic == kFloat32Fma || hop_work(call) > kMaxHopWork * weights) return false;
  const Index quantizing =
      weights * kWorkPerWeight + tokens * (call.d * kWorkPerFeature + call.units * kWorkPerUnit);
  return tokens * weights > quantizing * (arithmetic == kInt16Vnni ? 1 : kWithoutVnni);
}

Equilibration take_equilibration(Workspace& workspace, Index count) {
  return {workspace.take(count), workspace.take(count)};
}

}  // namespace

Arithmetic choose_arithmetic(FastestArithmetic fastest, const Call& call, Index tokens) {
  const bool allowed = call.tf32 && call.in.w1 && tokens > 0;
  if (!allowed || !(repays(fastest.tf32, call, tokens) || call.always_int16)) return kFloat32Fma;
  return fastest.tf32 == kInt16Vnni ? kInt16Vnni : kInt16Madd;
}

void quantize_weights(const Kernel& kernel, Call& call, bool projects, Workspace& workspace,
                      Threads threads) {
  if (!is_int16(call.arithmetic) || !(projects || call.grad.h)) return;
  Int16Weights& to = call.int16;
  if (projects) {
    to.by_feature = take_equilibration(workspace, call.d);
    to.max_error = workspace.take(1);
    to.rows = workspace.take(int16_matrix_floats(call.units, call.d));
  }
  if (call.grad.h) {
    to.by_unit = take_equilibration(workspace, call.units);
    to.columns = workspace.take(int16_matrix_floats(call.d, call.units));
  }
  const auto on_all_threads = [&](void (*step)(const Call&, ThreadShare)) {
    parallel_for(threads.working, threads,
                 [&](Index part, Index) { step(call, {part, threads.working}); });
  };
  on_all_threads(kernel.equilibrate_weights);
  if (projects) on_all_threads(kernel.quantize_weight_rows);
}

}  // namespace sase::pool
