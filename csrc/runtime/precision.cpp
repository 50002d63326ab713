#include "runtime/precision.h"

#include "runtime/plan.h"

namespace sase {
namespace {

// What rounding costs, as the multiply-adds that repay it on VNNI. Measured, and given a margin.
constexpr Index kWorkPerWeight = 192;
constexpr Index kWorkPerFeature = 56, kWorkPerUnit = 32;  // of each token
constexpr Index kWithoutVnni = 3;                         // times as many
// With hops that take this many times the projection's work, no gain would be noticed.
constexpr Index kMostHopWork = 2;

Tally tally;

bool repays(ProductKind kind, const Call& call, Index tokens) {
  const Index weights = projection_work(call);
  if (kind == kFloat32Product || hop_work(call) > kMostHopWork * weights) return false;
  const Index rounding =
      weights * kWorkPerWeight + tokens * (call.d * kWorkPerFeature + call.units * kWorkPerUnit);
  return tokens * weights > rounding * (kind == kVnniProduct ? 1 : kWithoutVnni);
}

Balance take_balance(Workspace& workspace, Index count) {
  return {workspace.take(count), workspace.take(count)};
}

}  // namespace

Product choose_product(const Cpu& cpu, const Call& call, Index tokens) {
  const bool allowed = call.tf32 && call.in.w1 && tokens > 0;
  const bool wins = repays(cpu.fastest, call, tokens);
  if (!allowed || !(wins || call.always_rounds)) return {kFloat32Product, nullptr};
  return {cpu.fastest == kVnniProduct ? kVnniProduct : kPairsProduct, &tally};
}

void round_weights(const Kernel& kernel, Call& call, bool projects, Workspace& workspace,
                   Threads threads) {
  if (call.product.kind == kFloat32Product || !(projects || call.grad.h)) return;
  RoundedWeights& to = call.rounded;
  if (projects) {
    to.by_feature = take_balance(workspace, call.d);
    to.most_error = workspace.take(1);
    to.rows = workspace.take(rounded_floats(call.units, call.d));
  }
  if (call.grad.h) {
    to.by_unit = take_balance(workspace, call.units);
    to.columns = workspace.take(rounded_floats(call.d, call.units));
  }
  const auto on_all_threads = [&](void (*step)(const Call&, Share)) {
    parallel_for(threads.working, threads,
                 [&](Index part, Index) { step(call, {part, threads.working}); });
  };
  on_all_threads(kernel.balance_weights);
  if (projects) on_all_threads(kernel.round_weight_rows);
}

Tally take_tally() {
  return {__atomic_exchange_n(&tally.rounded, 0, __ATOMIC_RELAXED),
          __atomic_exchange_n(&tally.refused, 0, __ATOMIC_RELAXED)};
}

}  // namespace sase
