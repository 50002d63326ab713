#include "runtime/schedule.h"

#include <algorithm>
#include <memory>

#include "runtime/buffers.h"
#include "runtime/threads.h"
#include "runtime/tiles.h"

namespace sase {
namespace {

constexpr Index kMostTiles = 12;          // that go through the stages together
constexpr Index kRoundFloats = 10 << 20;  // what their buffers may take
constexpr Index kCachedFloats = 1 << 17;

void by_tokens(const Call& call, const Plan& plan, const Pass& pass, Workspace& workspace,
               Index pool) {
  struct Own {
    TileBuffers buffers;
    Scratch scratch;
  };
  const Index tasks = plan.tasks.size();
  std::vector<Own> own(std::min(plan.threads, tasks));
  for (Own& one : own) {
    one = {take_tile_buffers(workspace, call, pass.backward),
           take_scratch(workspace, call, call.r, pass.backward)};
  }

  parallel_for(tasks, {pool, plan.threads}, [&](Index task, Index worker) {
    TileWalk walk(call, plan.tasks[task]);
    Tile tiles[2];  // this one and the next, which share their buffers
    tiles[0].buffers = tiles[1].buffers = own[worker].buffers;
    bool more = walk.next(tiles[0]);
    for (Index now = 0; more; now = 1 - now) {
      more = walk.next(tiles[1 - now]);
      Work work = {&tiles[now],
                   1,
                   {},
                   &own[worker].scratch,
                   more ? &tiles[1 - now] : nullptr,
                   pass.turned,
                   pass.backward ? pass.sums + task : nullptr};
      for (const Step& step : pass.steps) {
        work.range = {0, step.extent};
        if (step.stage) step.stage(call, work);
      }
    }
  });
}

// One stage for one round of tiles.
void share_out(const Call& call, const Step& step, Work round, const std::vector<Scratch>& scratch,
               Index pool) {
  const Tile &first = round.tiles[0], &last = round.tiles[round.tile_count - 1];
  const Index tokens = last.first + last.count - first.first;
  const Index threads = useful_threads(tokens * step.work, scratch.size());
  const Index granules = ceil_div(step.extent, step.granule);
  const Index needed = ceil_div(granules, ceil_div(step.widest, step.granule));
  const Index ranges = std::min(granules, round_up(needed, threads));
  const Index groups = step.sums ? 1 : std::min(round.tile_count, ceil_div(threads, ranges));

  parallel_for(ranges * groups, {pool, threads}, [&](Index share, Index worker) {
    const auto edge = [&](Index i) {
      return std::min(granules * i / ranges * step.granule, step.extent);
    };
    const Index range = share % ranges, group = share / ranges;
    const Index begin = round.tile_count * group / groups;
    Work work = round;
    work.tiles += begin;
    work.tile_count = round.tile_count * (group + 1) / groups - begin;
    work.range = {edge(range), edge(range + 1)};
    work.scratch = &scratch[worker];
    step.stage(call, work);
  });
}

void by_outputs(const Call& call, const Plan& plan, const Pass& pass, Workspace& workspace,
                Index pool) {
  const Task& task = plan.tasks.front();
  const Index hops = call.out.gram && !pass.backward ? call.r : std::min(call.r, cached_hops(call));
  std::vector<Scratch> scratch(plan.threads);
  for (Scratch& one : scratch) one = take_scratch(workspace, call, hops, pass.backward);

  // Rounds of equal size, each as large as the memory allows.
  const Index all = ceil_div(task.count, kTile);
  const Index most =
      std::clamp<Index>(kRoundFloats / tile_floats(call, pass.backward), 2, kMostTiles);
  const Index size = ceil_div(all, ceil_div(all, most));
  const std::unique_ptr<Tile[]> tiles(new Tile[size]);
  for (Index i = 0; i < size; ++i)
    tiles[i].buffers = take_tile_buffers(workspace, call, pass.backward);

  TileWalk walk(call, task);
  for (Index done = 0; done < all; done += size) {
    const Index count = std::min(size, all - done);
    for (Index i = 0; i < count; ++i) walk.next(tiles[i]);
    const Work round = {tiles.get(), count, {}, nullptr, nullptr, pass.turned, pass.sums};
    for (const Step& step : pass.steps) {
      if (step.stage) share_out(call, step, round, scratch, pool);
    }
  }
}

}  // namespace

Index cached_hops(const Call& call) {
  const Index granules = kCachedFloats / (call.da + call.dv) / kRowMultiple;
  return std::clamp<Index>(granules, 1, 16) * kRowMultiple;
}

void run_pass(const Call& call, const Plan& plan, const Pass& pass, Workspace& workspace,
              Index pool) {
  if (plan.tasks.empty()) return;
  (plan.cut == Cut::kByTokens ? by_tokens : by_outputs)(call, plan, pass, workspace, pool);
}

}  // namespace sase
