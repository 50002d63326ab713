#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "ops/pool/driver/driver.h"
#include "ops/pool/driver/precision.h"
#include "ops/pool/driver/schedule.h"
#include "platform/threads.h"

namespace sase::pool {
namespace {

// Zeroes the padding's rows of a gradient [batch, n, width].
void prepare_token_gradient(const Call& call, const Padding& padding, void* gradient, Index width,
                            Index threads) {
  if (!gradient) return;
  const Index bytes = width * element_bytes(call.dtype);
  prefer_huge_pages(gradient, call.batch * call.n * bytes);
  padding.each_run(width, threads, [&](Index batch, Index position, Index count) {
    std::memset(static_cast<char*>(gradient) + (batch * call.n + position) * bytes, 0,
                count * bytes);
  });
}

// The same for a gradient [batch, r, n].
void prepare_hop_gradient(const Call& call, const Padding& padding, float* gradient,
                          Index threads) {
  if (!gradient) return;
  prefer_huge_pages(gradient, call.batch * call.r * call.n * sizeof(float));
  padding.fill_by_hop(gradient, 0.f, threads);
}

// Calls body(gradient, its field among the sums, its size) on each weight's that is wanted.
template <class Body>
void each_weight(const Call& call, Body body) {
  const auto visit = [&](TypedPointer gradient, float* WeightGradients::* field, Index floats) {
    if (gradient) body(gradient, field, floats);
  };
  visit(call.grad.w1, &WeightGradients::w1, call.da * call.d);
  visit(call.grad.b1, &WeightGradients::b1, call.da);
  visit(call.grad.gate_weight, &WeightGradients::gate_weight, call.da * call.d);
  visit(call.grad.gate_bias, &WeightGradients::gate_bias, call.da);
  visit(call.grad.w2, &WeightGradients::w2, call.r * call.da);
  visit(call.grad.b2, &WeightGradients::b2, call.r);
}

// One for each task. The first is the gradient itself, if that is float32.
std::vector<WeightGradients> take_sums(const Call& call, Index tasks, Workspace& workspace) {
  std::vector<WeightGradients> sums(tasks);
  each_weight(call, [&](TypedPointer gradient, auto field, Index floats) {
    for (Index task = 0; task < tasks; ++task) {
      const bool in_place = task == 0 && gradient.dtype == kFloat32;
      sums[task].*field = in_place ? static_cast<float*>(gradient.data) : workspace.take(floats);
    }
  });
  return sums;
}

void add_up(const Kernel& kernel, const Call& call, const std::vector<WeightGradients>& sums,
            Index threads) {
  each_weight(call, [&](TypedPointer gradient, auto field, Index floats) {
    const Index passes = sums.size() - (gradient.dtype == kFloat32);
    if (passes == 0) return;
    parallel_ranges(floats, passes, threads, [&](Index begin, Index end) {
      float* total = sums[0].*field;
      for (std::size_t task = 1; task < sums.size(); ++task) {
        const float* part = sums[task].*field;
        for (Index i = begin; i < end; ++i) total[i] += part[i];
      }
      if (total == gradient.data) return;
      kernel.convert(gradient + begin, {total + begin, kFloat32}, end - begin);
    });
  });
}

void compute_q_and_delta(const Kernel& kernel, Call& call, Workspace& workspace, Index threads) {
  const Index hops = call.sequences * call.r;
  if (sums_delta_ahead(call)) call.delta = workspace.take(hops);
  if (call.grad_out.dgram || call.grad_out.dpenalty) {
    const Dtype dtype = is_bfloat16(call.hop_arithmetic) ? kBFloat16 : kFloat32;
    call.q = {workspace.take(ceil_div(hops * call.r * element_bytes(dtype), sizeof(float))), dtype};
  }
  if (!call.delta && !call.q) return;
  const Index tokens_each = call.batch * call.n / call.sequences;
  const Index floats = (reads_m(call) ? call.dv : 1) + (call.q ? 2 * call.r : 0) +
                       (call.grad_out.dattention ? 4 * tokens_each : 0);
  parallel_ranges(hops, floats, threads,
                  [&](Index begin, Index end) { kernel.start_backward(call, {begin, end}); });
}

void run_stages(const Kernel& kernel, const Call& call, const ThreadPlan& plan,
                const BackwardWeights& weights, const WeightGradients* sums, Workspace& workspace,
                Index threads) {
  const Gradients& grad = call.grad;
  const bool wants_ds = wants_dz(grad) || grad.w2 || grad.b2 || grad.scores;
  const bool quantizes_dz = wants_dz(grad) && is_int16(call.arithmetic);
  const bool needs_attention = !grad.attention || call.q;
  const Index projection = projection_work(call), scoring = call.r * call.da,
              pooling = call.r * call.dv;

  const auto by_units = [&](Stage stage, Index work, bool sums_over_tiles) {
    return StagePlan{stage, call.da, kGroup, call.da, work, sums_over_tiles};
  };
  const auto by_hops = [&](Stage stage, Index work, bool sums_over_tiles) {
    return StagePlan{stage, call.r, kHopGranule, cached_hops(call), work, sums_over_tiles};
  };
  const auto by_columns = [&](Stage stage, Index width, Index work) {
    return StagePlan{stage, width, kNrMultiple, width, work, false};
  };
  const std::initializer_list<StagePlan> steps = {
      {kernel.read_for_backward, 1, 1, 1, kCopyWork * (call.d + call.dv), false},
      by_units(needs_hidden(call) ? kernel.hidden_layer : nullptr,
               call.out.hidden ? kCopyWork * call.units : projection, false),
      by_hops(needs_attention ? kernel.attention : nullptr,
              call.out.scores ? kCopyWork * call.r : scoring, false),
      by_hops(grad.attention ? kernel.attention_gradient : nullptr, pooling, false),
      by_hops(wants_ds ? kernel.score_gradient : nullptr, pooling + scoring, true),
      by_units(wants_dz(grad) ? kernel.hidden_gradient : nullptr, scoring + projection, true),
      {quantizes_dz ? kernel.quantize_gradient : nullptr, 1, 1, 1,
       kCopyWork * (call.d + call.units), false},
      by_units(quantizes_dz ? kernel.weight_gradient : nullptr, projection, true),
      {transposes_dz(call) ? kernel.transpose_dz : nullptr, call.units, kGroup, call.units,
       kCopyWork * call.units, false},
      by_columns(grad.h || grad.gate ? kernel.token_gradient : nullptr, call.d,
                 projection + pooling),
      by_columns(grad.values ? kernel.value_gradient : nullptr, call.dv, pooling),
  };
  run_pass(call, plan, {steps, true, &weights, sums}, workspace, threads);
}

}  // namespace

Partition backward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads) {
  // Delta within tiles has no term for dsum. It needs saved scores, as its tiles are cut
  // differently from forward's, and int16 would then recompute other scores.
  call.sums_delta_in_tiles =
      call.may_sum_delta_in_tiles && call.out.scores && !call.grad_out.dsum && !call.grad.attention;
  SASE_CHECK(!call.sums_delta_in_tiles || call.n <= kTile);
  const bool m_is_empty = call.sequences * call.r * call.dv == 0;  // and so null
  SASE_CHECK(!reads_m(call) || m_is_empty || (call.out.m && call.out.m.dtype == kFloat32));
  call.units = call.gated ? 2 * call.da : call.da;
  call.vector_width = kernel.vector_width;
  call.packs_tokens = repays_packing_tokens(call, call.units);
  Workspace workspace;
  const Padding padding(call, workspace);
  choose_arithmetic(fastest, call, padding.tokens);
  widen_parameters(kernel, call, padding.tokens, workspace, threads);
  const ThreadPlan plan = plan_backward(call, padding, threads);
  const Index tasks = plan.tasks.size();
  prepare_token_gradient(call, padding, call.grad.h, call.d, threads);
  prepare_token_gradient(call, padding, call.grad.values, call.dv, threads);
  prepare_token_gradient(call, padding, call.grad.gate, call.da, threads);
  prepare_hop_gradient(call, padding, call.grad.scores, threads);
  prepare_hop_gradient(call, padding, call.grad.attention, threads);
  if (tasks == 0) {
    each_weight(call, [](TypedPointer gradient, auto, Index count) {
      std::memset(gradient.data, 0, count * element_bytes(gradient.dtype));
    });
    return plan.partition;
  }

  // A shared copy would go out to memory and back, only for each thread to read it once.
  // But the threads' blocks must not take more memory than that copy.
  call.packs_w1_as_used = call.grad.h && call.in.w1 && call.arithmetic == kFloat32Fma &&
                          padding.tokens <= plan.threads * kTile &&
                          plan.threads * kW1Block <= call.d;
  const Index packed = shares_packed_w1(call) ? panel_floats(call.units, call.d) : 0;
  const BackwardWeights weights = {workspace.take(packed),
                                   {workspace.take(call.da * call.r), call.in.w2.dtype}};
  const std::vector<WeightGradients> sums = take_sums(call, tasks, workspace);

  compute_q_and_delta(kernel, call, workspace, threads);
  if (needs_hidden(call)) {
    quantize_weights(kernel, call, !call.out.hidden, workspace, {threads, plan.threads});
    parallel_for(plan.threads, {threads, plan.threads}, [&](Index part, Index) {
      kernel.pack_weights(call, weights, {part, plan.threads});
    });
  }
  run_stages(kernel, call, plan, weights, sums.data(), workspace, threads);
  add_up(kernel, call, sums, threads);
  return plan.partition;
}

}  // namespace sase::pool
