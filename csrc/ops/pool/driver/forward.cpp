#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "ops/pool/driver/driver.h"
#include "ops/pool/driver/merge.h"
#include "ops/pool/driver/precision.h"
#include "ops/pool/driver/schedule.h"
#include "platform/threads.h"

namespace sase::pool {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Outputs that the caller does not want, but that others are made from.
void allocate_missing_outputs(Call& call, Workspace& workspace) {
  Outputs& out = call.out;
  const Index hops = call.sequences * call.r;
  if (!out.max) out.max = workspace.take(hops);
  if (!out.sum) out.sum = workspace.take(hops);
  if (out.penalty && !out.gram) out.gram = workspace.take(hops * call.r);
  if (out.attention && !out.scores) {
    out.scores = call.dtype == kFloat32 ? static_cast<float*>(out.attention)
                                        : workspace.take(call.batch * call.r * call.n);
  }
}

// M is null if it is wanted in 16 bits.
Partial output_of(const Call& call, Index sequence) {
  const Index hop = sequence * call.r;
  const TypedPointer m = call.out.m + hop * call.dv;
  return {m.dtype == kFloat32 ? static_cast<float*>(m.data) : nullptr, call.out.max + hop,
          call.out.sum + hop, call.out.gram ? call.out.gram + hop * call.r : nullptr};
}

// A sequence's first chunk is built in the output, and the others in the workspace.
void place_partials(const Call& call, const Padding& padding, ThreadPlan& plan,
                    Workspace& workspace) {
  const Index r = call.r;
  const Index firsts = std::count_if(padding.real.begin(), padding.real.end(),
                                     [](const RealTokens& real) { return real.count > 0; });
  const Index floats = round_up(r * (call.dv + 2 + (call.out.gram ? r : 0)), kGroup);
  float* spare = workspace.take((plan.chunks.size() - firsts) * floats);
  Index previous = -1;
  for (Chunk& chunk : plan.chunks) {
    if (chunk.sequence != previous) {
      chunk.partial = output_of(call, previous = chunk.sequence);
    } else {
      float* max = spare + r * call.dv;
      chunk.partial = {spare, max, max + r, call.out.gram ? max + 2 * r : nullptr};
      spare += floats;
    }
  }
}

// An M in 16 bits is summed in the workspace. A task's whole sequences take turns in one place,
// which stays in cache.
void place_sums_of_m(const Call& call, const Padding& padding, ThreadPlan& plan,
                     Workspace& workspace) {
  std::size_t next_task = 0;
  float* shared = nullptr;
  for (Chunk& chunk : plan.chunks) {
    if (next_task < plan.tasks.size() && &chunk == plan.tasks[next_task].chunks) {
      ++next_task;
      shared = nullptr;
    }
    if (chunk.partial.m) continue;
    chunk.writes_m = chunk.count == padding.real[chunk.sequence].count;
    if (chunk.writes_m && !shared) shared = workspace.take(call.r * call.dv);
    chunk.partial.m = chunk.writes_m ? shared : workspace.take(call.r * call.dv);
  }
}

// The parts of the outputs that no real token writes.
void fill_unreached(const Call& call, const Padding& padding, Index threads) {
  const Index r = call.r;
  for (Index b = 0; b < call.sequences; ++b) {
    if (padding.real[b].count > 0) continue;
    const Partial out = output_of(call, b);
    const TypedPointer m = call.out.m + b * r * call.dv;
    std::memset(m.data, 0, r * call.dv * element_bytes(m.dtype));
    std::fill_n(out.max, r, kMinusInfinity);
    std::fill_n(out.sum, r, 0.f);
    if (out.gram) std::fill_n(out.gram, r * r, 0.f);
  }
  if (call.out.scores) padding.fill_by_hop(call.out.scores, kMinusInfinity, threads);
  if (call.out.hidden && call.hidden_is_seen) {
    const Index used = padding.tokens / kGroup * kGroup;  // the last tokens fill a group in part
    const Index width = saved_per_token(call), all = round_up(call.batch * call.n, kGroup);
    const TypedPointer unused = call.out.hidden + used * width;
    parallel_ranges(all - used, width, threads, [&](Index begin, Index end) {
      std::memset((unused + begin * width).data, 0,
                  (end - begin) * width * element_bytes(unused.dtype));
    });
  }
}

// Whether the projection can be h w1^T, whose result is transposed, and not w1 h^T. It reads h in
// place, and makes all of a tile's units at once.
bool can_transpose_w1(const Call& call, const ThreadPlan& plan) {
  const bool reads_h_in_place = call.dtype == kFloat32 && call.arithmetic == kFloat32Fma &&
                                call.in.h.feature_stride == 1 && !call.input_drop;
  return call.in.w1 && reads_h_in_place && plan.partition == Partition::kByTokens;
}

// Transposing a token takes as long as about eight units do. That must outweigh transposing the
// result, idle lanes, and one thread's packing.
bool repays_transposing_w1(const Call& call, Index tokens, const ThreadPlan& plan) {
  constexpr Index kMaxUnits = 128, kMinFeaturesPerUnit = 4, kMaxIdleLanes = 4, kTokensPerUnit = 8;
  const Index units = call.units, idle_lanes = round_up(units, call.vector_width) - units;
  return units <= kMaxUnits && call.d >= kMinFeaturesPerUnit * units &&
         idle_lanes <= kMaxIdleLanes && tokens >= kTokensPerUnit * units * plan.threads;
}

void run_stages(const Kernel& kernel, const Call& call, const ThreadPlan& plan,
                Workspace& workspace, Index threads) {
  const Index r = call.r;
  const auto for_gram = [&](Stage stage) { return call.out.gram ? stage : nullptr; };
  const std::initializer_list<StagePlan> steps = {
      {kernel.read, 1, 1, 1, kCopyWork * (call.d + call.dv), false},
      {kernel.project, call.da, kGroup, call.da, projection_work(call), false},
      {kernel.score_and_pool, r, kHopGranule, cached_hops(call), hop_work(call), true},
      {for_gram(kernel.transpose_attention), r, kGroup, r, kCopyWork * r, false},
      {for_gram(kernel.gram), r, kGramBlock, kGramBlock, r * r / 2, true},
  };
  run_pass(call, plan, {steps, false, nullptr, nullptr}, workspace, threads);
}

void finish(const Kernel& kernel, const Call& call, Workspace& workspace, Index threads) {
  const Outputs& out = call.out;
  if (!out.attention && !out.penalty) return;
  if (call.sequences == 0) {  // packed tokens that belong to no sequence
    if (out.attention) std::memset(out.attention, 0, call.r * call.n * element_bytes(call.dtype));
    return;
  }
  float* terms = workspace.take(call.sequences * call.r);
  const Index tokens_each = call.batch * call.n / call.sequences;
  const Index floats = (out.attention ? 4 * tokens_each : 0) + (out.penalty ? call.r : 0);
  parallel_ranges(call.sequences * call.r, floats, threads,
                  [&](Index begin, Index end) { kernel.finish(call, {begin, end}, terms); });
  for (Index b = 0; out.penalty && b < call.sequences; ++b) {
    const double sum = std::accumulate(terms + b * call.r, terms + (b + 1) * call.r, 0.0);
    out.penalty[b] = static_cast<float>(sum);
  }
}

}  // namespace

Partition forward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads) {
  call.units = call.gated ? 2 * call.da : call.da;
  call.vector_width = kernel.vector_width;
  call.packs_tokens = repays_packing_tokens(call, call.r);
  Workspace workspace;
  const Padding padding(call, workspace);
  cast_parameters(kernel, call, workspace, threads);
  choose_arithmetic(fastest, call, padding.tokens);
  widen_parameters(kernel, call, padding.tokens, workspace, threads);
  allocate_missing_outputs(call, workspace);
  ThreadPlan plan = plan_forward(call, padding, threads);
  place_partials(call, padding, plan, workspace);
  if (call.out.m.dtype != kFloat32) place_sums_of_m(call, padding, plan, workspace);

  const Index tokens = call.batch * call.n;
  prefer_huge_pages(call.out.m.data,
                    call.sequences * call.r * call.dv * element_bytes(call.out.m.dtype));
  prefer_huge_pages(call.out.gram, call.sequences * call.r * call.r * sizeof(float));
  prefer_huge_pages(call.out.scores, tokens * call.r * sizeof(float));
  prefer_huge_pages(call.out.attention, tokens * call.r * element_bytes(call.dtype));
  prefer_huge_pages(call.out.hidden.data,
                    tokens * saved_per_token(call) * element_bytes(call.out.hidden.dtype));
  fill_unreached(call, padding, threads);
  quantize_weights(kernel, call, true, workspace, {threads, plan.threads});
  if (can_transpose_w1(call, plan) && repays_transposing_w1(call, padding.tokens, plan)) {
    call.w1t = workspace.take(panel_floats(call.d, call.units));
    kernel.transpose_w1(call);
  }
  run_stages(kernel, call, plan, workspace, threads);
  merge_chunks(kernel, call, plan.chunks, threads);
  finish(kernel, call, workspace, threads);
  return plan.partition;
}

}  // namespace sase::pool
