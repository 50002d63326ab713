#include "ops/linear/driver/driver.h"

#include <algorithm>
#include <cstring>

#include "ops/linear/driver/plan.h"
#include "platform/memory.h"
#include "platform/threads.h"

namespace sase::linear {
namespace {

// The mask is read once, so that no other thread can change it midway.
struct Rows {
  std::vector<Index> real, padding;
  Index count;  // of real tokens

  explicit Rows(Call& call) : count(call.tokens) {
    if (!call.in.mask) return;
    for (Index i = 0; i < call.tokens; ++i) (call.in.mask[i] ? real : padding).push_back(i);
    count = real.size(), call.real = real.data();
  }

  // For a tensor [tokens, width] whose real tokens the tasks will write.
  void prepare_to_write(TypedPointer tensor, Index width, Index threads) const {
    const Index bytes = width * element_bytes(tensor.dtype);
    prefer_huge_pages(tensor.data, (count + padding.size()) * bytes);
    if (padding.empty()) return;
    parallel_ranges(padding.size(), width, threads, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) std::memset((tensor + padding[i] * width).data, 0, bytes);
    });
  }
};

// Room for a B [k, n] that serves `m` rows of A.
PackedB take_packed(Workspace& workspace, FastestArithmetic fastest, const Call& call, Index m,
                    Index k, Index n) {
  const Arithmetic arithmetic = choose_arithmetic(fastest, precision_of(call), m, k, n);
  return packed_b_in(workspace.take(packed_b_floats(arithmetic, k, n)), arithmetic, k, n);
}

PackedB take_weight(Workspace& workspace, FastestArithmetic fastest, const Call& call,
                    const Task& task, Index depth) {
  if (!repays_packing(fastest, call, size(task.tokens))) return {kFloat32Fma, depth, 0, {}, {}, {}};
  return take_packed(workspace, fastest, call, size(task.tokens), depth, task.block);
}

void run(decltype(Kernel::forward) stage, const Call& call, const std::vector<Task>& tasks,
         Index threads) {
  if (tasks.empty()) return;
  parallel_for(tasks.size(), {threads, threads}, [&](Index i, Index) { stage(call, tasks[i]); });
}

// Adds the later tokens' sums to the first ones', in a fixed order. If `gradient` has 16 bits, it
// then gets the rounded total.
void add_copies(const Kernel& kernel, const std::vector<Task>& tasks, float* Task::* sums,
                TypedPointer gradient, Index count, Index threads) {
  float* const total = tasks[0].*sums;
  if (!total) return;
  parallel_ranges(count, 2, threads, [&](Index begin, Index end) {
    for (const Task& task : tasks) {
      if (task.tokens.begin == 0 || task.columns.begin != 0) continue;
      const float* const part = task.*sums;
      for (Index i = begin; i < end; ++i) total[i] += part[i];
    }
    if (gradient.dtype == kFloat32) return;
    kernel.convert(gradient + begin, {total + begin, kFloat32}, end - begin);
  });
}

}  // namespace

void run_forward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads) {
  const Rows rows(call);
  const Index k = call.in_features, n = call.out_features;
  rows.prepare_to_write(call.out.y, n, threads);
  prefer_huge_pages(call.out.saved, call.tokens * n * (call.activation == kRelu ? 1 : 4));

  Workspace workspace;
  std::vector<Task> tasks = plan_tasks(call, {rows.count, k, n, false}, threads);
  for (Task& task : tasks) {
    const Index tile = min(kRows, size(task.tokens));
    task.weight = take_weight(workspace, fastest, call, task, k);
    task.a = workspace.take(tile * padded_stride(k));
    task.operand = workspace.take(prepared_a_floats(tile, k));
    task.c = workspace.take(tile * padded_stride(task.block));
    task.bias = workspace.take(padded_stride(task.block * (flattens_rows(call) ? tile : 1)));
  }
  run(kernel.forward, call, tasks, threads);
}

void run_backward(const Kernel& kernel, FastestArithmetic fastest, Call call, Index threads) {
  const Rows rows(call);
  const Index k = call.in_features, n = call.out_features;
  const TypedPointer weight_grad = call.grad.weight;
  auto* dbias = static_cast<float*>(call.grad.bias.data);
  if (call.grad.x) rows.prepare_to_write(call.grad.x, k, threads);
  const Index dweight_bytes = n * k * element_bytes(weight_grad.dtype);
  prefer_huge_pages(weight_grad.data, dweight_bytes);
  if (!rows.count) {
    if (weight_grad) std::memset(weight_grad.data, 0, dweight_bytes);
    if (dbias) std::fill_n(dbias, n, 0.f);
    return;
  }

  Workspace workspace;
  const Index columns = call.grad.x || weight_grad ? k : 1;
  std::vector<Task> tasks = plan_tasks(call, {rows.count, n, columns, bool(weight_grad)}, threads);
  const bool has_copies = tasks.back().tokens.begin > 0;
  const bool rounds = weight_grad && weight_grad.dtype != kFloat32;
  float* dweight = rounds ? workspace.take(n * k) : static_cast<float*>(weight_grad.data);
  for (Task& task : tasks) {
    task.rounds_dweight = rounds && !has_copies;
    if (task.tokens.begin > 0 && task.columns.begin == 0) {
      if (dweight) dweight = workspace.take(n * k);
      if (dbias) dbias = workspace.take(n);
    }
    task.dweight = dweight, task.dbias = dbias;
    const Index tile = min(kDepth, size(task.tokens));
    if (call.grad.x) task.weight = take_weight(workspace, fastest, call, task, n);
    const Index widest = min(kMaxBlock, size(task.features));
    if (dweight) task.x = take_packed(workspace, fastest, call, n, tile, widest);
    task.a = workspace.take(round_up(tile, kMaxLanes) * padded_stride(n));  // in whole squares
    task.operand = workspace.take(prepared_a_floats(kRows, max(n, tile)));
    task.c = workspace.take(min(kRows, tile) * padded_stride(task.block));
    task.transposed = workspace.take(kRows * padded_stride(kDepth));
  }
  run(kernel.backward, call, tasks, threads);
  if (!has_copies) return;
  add_copies(kernel, tasks, &Task::dweight, weight_grad, n * k, threads);
  add_copies(kernel, tasks, &Task::dbias, call.grad.bias, n, threads);
}

}  // namespace sase::linear
