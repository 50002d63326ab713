#include "ops/pool/driver/schedule.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "ops/pool/driver/buffers.h"
#include "ops/pool/driver/tiles.h"
#include "platform/threads.h"

namespace sase::pool {
namespace {

constexpr Index kMaxTiles = 12;             // that go through the stages together
constexpr Index kBatchFloats = 10 << 20;    // what their buffers may take
constexpr Index kL3ShareFloats = 1 << 19;   // a core's share of the last cache
constexpr Index kOwnTokenWidths = 1 << 16;  // threads times token width, where each has a copy

void by_tokens(const Call& call, const ThreadPlan& plan, const Pass& pass, Workspace& workspace,
               Index threads) {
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

  parallel_for(tasks, {threads, plan.threads}, [&](Index task, Index worker) {
    TileIterator walk(call, plan.tasks[task]);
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
                   pass.weights,
                   pass.backward ? pass.sums + task : nullptr};
      for (const StagePlan& step : pass.steps) {
        work.range = {0, step.extent};
        if (step.stage) step.stage(call, work);
      }
    }
  });
}

// One stage for one batch of tiles. Calls body(tiles, range, worker) on each share.
template <class Body>
void share_out(const StagePlan& step, const Tile* tiles, Index count, Threads threads, Body body) {
  const Index tokens = tiles[count - 1].first + tiles[count - 1].count - tiles[0].first;
  threads.working = useful_threads(tokens * step.work, threads.working);
  const Index granules = ceil_div(step.extent, step.granule);
  const Index needed = ceil_div(granules, ceil_div(step.widest, step.granule));
  const Index ranges = std::min(granules, round_up(needed, threads.working));
  const Index groups = step.sums ? 1 : std::min(count, ceil_div(threads.working, ranges));
  parallel_for(ranges * groups, threads, [&](Index share, Index worker) {
    const Index range = share % ranges, group = share / ranges;
    body(Range{count * group / groups, count * (group + 1) / groups},
         range_of({range, ranges}, step.extent, step.granule), worker);
  });
}

std::vector<Scratch> scratch_for_shares(const Call& call, const ThreadPlan& plan, const Pass& pass,
                                        Workspace& workspace) {
  const Index hops = std::min(call.r, cached_hops(call));
  std::vector<Scratch> scratch(plan.threads);
  for (Scratch& one : scratch) one = take_scratch(workspace, call, hops, pass.backward);
  return scratch;
}

void by_outputs(const Call& call, const ThreadPlan& plan, const Pass& pass, Workspace& workspace,
                Index threads) {
  const std::vector<Scratch> scratch = scratch_for_shares(call, plan, pass, workspace);

  // Batches of equal size, each as large as the memory allows.
  const Index all = ceil_div(plan.tasks.front().count, kTile);
  const Index fit = kBatchFloats / tile_floats(call, pass.backward);
  const Index size = ceil_div(all, ceil_div(all, std::clamp<Index>(fit, 2, kMaxTiles)));
  const std::unique_ptr<Tile[]> tiles(new Tile[size]);
  for (Index i = 0; i < size; ++i) {
    tiles[i].buffers = take_tile_buffers(workspace, call, pass.backward);
  }

  TileIterator walk(call, plan.tasks.front());
  const auto next_batch = [&] {
    Index count = 0;
    while (count < size && walk.next(tiles[count])) ++count;
    return count;
  };
  while (const Index count = next_batch()) {
    for (const StagePlan& step : pass.steps) {
      if (!step.stage) continue;
      share_out(step, &tiles[0], count, {threads, plan.threads},
                [&](Range some, Range range, Index worker) {
                  step.stage(call, {&tiles[some.begin], some.end - some.begin, range,
                                    &scratch[worker], nullptr, pass.weights, pass.sums});
                });
    }
  }
}

// The same for a single tile, which every thread reads for itself: fetching it from another core's
// cache, and waiting for that core first, takes longer.
void one_tile_by_outputs(const Call& call, const ThreadPlan& plan, const Pass& pass,
                         Workspace& workspace, Index threads) {
  struct alignas(64) Own {
    TileBuffers buffers;
    bool has_read = false;
    Tile tile;
  };
  const std::vector<Scratch> scratch = scratch_for_shares(call, plan, pass, workspace);
  const std::unique_ptr<Own[]> own(new Own[plan.threads]);
  own[0].buffers = take_tile_buffers(workspace, call, pass.backward);
  for (Index i = 1; i < plan.threads; ++i) {
    own[i].buffers = with_own_tokens(own[0].buffers, workspace, call, pass.backward);
  }

  Tile whole;
  TileIterator(call, plan.tasks.front()).next(whole);
  const StagePlan* const read = pass.steps.begin();
  for (const StagePlan* step = read + 1; step != pass.steps.end(); ++step) {
    if (!step->stage) continue;
    share_out(*step, &whole, 1, {threads, plan.threads}, [&](Range, Range range, Index worker) {
      Own& mine = own[worker];
      const Work work = {&mine.tile, 1, range, &scratch[worker], nullptr, pass.weights, pass.sums};
      if (!std::exchange(mine.has_read, true)) {
        TileIterator(call, plan.tasks.front()).next(mine.tile);
        mine.tile.buffers = mine.buffers;
        read->stage(call, work);
      }
      step->stage(call, work);
    });
  }
}

}  // namespace

Index cached_hops(const Call& call) {
  const Index granules = kL3ShareFloats / (call.da + call.dv) / kMrMultiple;
  return std::clamp<Index>(granules, 1, 16) * kMrMultiple;
}

void run_pass(const Call& call, const ThreadPlan& plan, const Pass& pass, Workspace& workspace,
              Index threads) {
  if (plan.tasks.empty()) return;
  if (plan.partition == Partition::kByTokens)
    return by_tokens(call, plan, pass, workspace, threads);
  if (plan.tasks.front().count <= kTile && plan.threads * (call.d + call.dv) <= kOwnTokenWidths) {
    return one_tile_by_outputs(call, plan, pass, workspace, threads);
  }
  by_outputs(call, plan, pass, workspace, threads);
}

}  // namespace sase::pool
