#include "runtime/driver.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "runtime/memory.h"
#include "runtime/merge.h"
#include "runtime/plan.h"
#include "runtime/threads.h"

namespace sase {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
constexpr Index kLeastParallelFloats = 1 << 16;

Index round_up(Index a, Index b) { return (a + b - 1) / b * b; }

// Calls body(begin, end) on ranges that cover [0, count); each item is `floats` of memory work.
template <class Body>
void parallel_ranges(Index count, Index floats, Index threads, Body body) {
  const Index parts = std::clamp<Index>(count * floats / kLeastParallelFloats, 1, threads);
  parallel_for(parts, threads,
               [&](Index part, Index) { body(count * part / parts, count * (part + 1) / parts); });
}

// Calls body(batch, position, count) on each run of tokens that no sequence counts.
template <class Body>
void each_padding_run(const Call& call, const Plan& plan, Index floats, Index threads, Body body) {
  if (plan.tokens == call.batch * call.n) return;
  if (const Index* offsets = call.at.offsets) {
    const Index first = call.sequences ? offsets[0] : 0;
    body(0, 0, first);
    return body(0, first + plan.tokens, call.n - first - plan.tokens);
  }
  const std::uint8_t* mask = call.at.mask;
  parallel_ranges(call.batch * call.n, floats, threads, [&](Index row, Index end) {
    while ((row = std::find(mask + row, mask + end, 0) - mask) < end) {
      const Index first = row, stop = std::min(end, round_up(row + 1, call.n));
      while (row < stop && !mask[row]) ++row;
      body(first / call.n, first % call.n, row - first);
    }
  });
}

std::vector<Scratch> take_scratch(Workspace& workspace, const Call& call, const Plan& plan,
                                  Index threads, bool backward) {
  Index hops = 0;
  for (const Task& task : plan.tasks) hops = std::max(hops, task.hops);
  std::vector<Scratch> scratch(std::min<Index>(threads, plan.tasks.size()));
  for (Scratch& one : scratch) one = workspace.take_scratch(call, hops, backward);
  return scratch;
}

Partial output_of(const Call& call, Index sequence) {
  const Index hop = sequence * call.r;
  return {call.at.m + hop * call.dv, call.at.max + hop, call.at.sum + hop,
          call.at.gram ? call.at.gram + hop * call.r : nullptr};
}

// A sequence's first piece is built in the output, and the others in the workspace.
void place_partials(const Call& call, Plan& plan, Workspace& workspace) {
  const Index r = call.r,
              filled = plan.counts.size() - std::count(plan.counts.begin(), plan.counts.end(), 0);
  const Index floats = round_up(r * (call.dv + 2 + (call.at.gram ? r : 0)), kGroup);
  float* spare = workspace.take((plan.pieces.size() - filled) * floats);
  Index previous = -1;
  for (Piece& piece : plan.pieces) {
    if (piece.sequence != previous) {
      piece.partial = output_of(call, previous = piece.sequence);
    } else {
      float* max = spare + r * call.dv;
      piece.partial = {spare, max, max + r, call.at.gram ? max + 2 * r : nullptr};
      spare += floats;
    }
  }
}

// The parts of forward's outputs that no real token writes.
void fill_unreached(const Call& call, const Plan& plan, Index threads) {
  const Index r = call.r;
  for (Index b = 0; b < call.sequences; ++b) {
    if (plan.counts[b] > 0) continue;
    const Partial out = output_of(call, b);
    std::fill_n(out.m, r * call.dv, 0.f);
    std::fill_n(out.max, r, kMinusInfinity);
    std::fill_n(out.sum, r, 0.f);
    if (out.gram) std::fill_n(out.gram, r * r, 0.f);
  }
  if (call.at.scores) {
    each_padding_run(call, plan, r, threads, [&](Index batch, Index position, Index count) {
      for (Index row = batch * r; row < (batch + 1) * r; ++row) {
        std::fill_n(call.at.scores + row * call.n + position, count, kMinusInfinity);
      }
    });
  }
  if (call.at.hidden) {
    const Index used = round_up(plan.tokens, kGroup), all = round_up(call.batch * call.n, kGroup);
    float* unused = call.at.hidden + used * call.units;
    parallel_ranges(all - used, call.units, threads, [&](Index begin, Index end) {
      std::fill(unused + begin * call.units, unused + end * call.units, 0.f);
    });
  }
}

void prepare_token_gradient(const Call& call, const Plan& plan, void* gradient, Index width,
                            Index threads) {
  if (!gradient) return;
  const Index bytes = width * (call.dtype == kFloat32 ? 4 : 2);
  prefer_huge_pages(gradient, call.batch * call.n * bytes);
  each_padding_run(call, plan, width, threads, [&](Index batch, Index position, Index count) {
    std::memset(static_cast<char*>(gradient) + (batch * call.n + position) * bytes, 0,
                count * bytes);
  });
}

// Calls body(field, floats) on each weight gradient that is wanted.
template <class Body>
void each_weight(const Call& call, Body body) {
  const std::pair<float* WeightGrads::*, Index> fields[] = {
      {&WeightGrads::w1, call.da * call.d}, {&WeightGrads::b1, call.da},
      {&WeightGrads::wg, call.da * call.d}, {&WeightGrads::bg, call.da},
      {&WeightGrads::w2, call.r * call.da}, {&WeightGrads::b2, call.r}};
  for (const auto& [field, floats] : fields) {
    if (call.at.dw.*field) body(field, floats);
  }
}

}  // namespace

Call make_call(const std::vector<Index>& sizes, const std::vector<std::uintptr_t>& addresses) {
  if (sizes.size() * sizeof sizes[0] != sizeof(Sizes) ||
      addresses.size() * sizeof addresses[0] != sizeof(Buffers)) {
    throw std::invalid_argument("the extension was built from other sources; reinstall sase-fast");
  }
  Sizes unpacked;
  Buffers at;
  std::memcpy(&unpacked, sizes.data(), sizeof unpacked);
  std::memcpy(&at, addresses.data(), sizeof at);
  return {unpacked, at, at.wg ? 2 * unpacked.da : unpacked.da};
}

void forward(const Kernel& kernel, const Call& call, Index threads) {
  Plan plan = plan_forward(call, threads);
  Workspace workspace;
  const std::vector<Scratch> scratch = take_scratch(workspace, call, plan, threads, false);
  place_partials(call, plan, workspace);

  prefer_huge_pages(call.at.m, call.sequences * call.r * call.dv * sizeof(float));
  prefer_huge_pages(call.at.scores, call.batch * call.n * call.r * sizeof(float));
  prefer_huge_pages(call.at.hidden, call.batch * call.n * call.units * sizeof(float));
  fill_unreached(call, plan, threads);
  parallel_for(plan.tasks.size(), threads, [&](Index task, Index worker) {
    kernel.forward(call, plan.tasks[task], scratch[worker]);
  });
  merge_pieces(call, plan.pieces, threads);
}

void backward(const Kernel& kernel, const Call& call, Index threads) {
  const Plan plan = plan_backward(call, threads);
  const Index tasks = plan.tasks.size();
  prepare_token_gradient(call, plan, call.at.dh, call.d, threads);
  prepare_token_gradient(call, plan, call.at.dvalues, call.dv, threads);
  if (tasks == 0) {
    return each_weight(
        call, [&](auto field, Index floats) { std::fill_n(call.at.dw.*field, floats, 0.f); });
  }

  Workspace workspace;
  const std::vector<Scratch> scratch = take_scratch(workspace, call, plan, threads, true);
  const Index packed = (round_up(call.units, kGroup) + 1) * round_up(call.d, kPanelMultiple);
  const TurnedWeights turned = {workspace.take(call.at.dh ? packed : 0),
                                workspace.take(call.da * call.r)};
  // The first task sums into the outputs, and each other into a copy.
  std::vector<WeightGrads> grads(tasks, call.at.dw);
  for (Index task = 1; task < tasks; ++task) {
    each_weight(call,
                [&](auto field, Index floats) { grads[task].*field = workspace.take(floats); });
  }

  parallel_for(tasks, threads,
               [&](Index task, Index) { kernel.turn_weights(call, turned, task, tasks); });
  parallel_for(tasks, threads, [&](Index task, Index worker) {
    kernel.backward(call, plan.tasks[task], scratch[worker], turned, grads[task]);
  });
  each_weight(call, [&](auto field, Index floats) {
    parallel_ranges(floats, tasks - 1, threads, [&](Index begin, Index end) {
      float* total = call.at.dw.*field;
      for (Index task = 1; task < tasks; ++task) {
        const float* part = grads[task].*field;
        for (Index i = begin; i < end; ++i) total[i] += part[i];
      }
    });
  });
}

}  // namespace sase
