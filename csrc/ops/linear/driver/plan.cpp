#include "ops/linear/driver/plan.h"

namespace sase::linear {
namespace {

// Costs, as the multiply-adds that take as long. They were fitted to 900 random sizes on two
// threads.
constexpr double kReadWork = 8;      // of reading or packing one number
constexpr double kElementWork = 32;  // of one number in a pass outside the products
// Where two threads' parts of a row meet, a cache line moves back and forth between their cores.
constexpr double kSharedRowWork = 6000;
constexpr double kWakeWork = 6e5;  // of waking the threads

constexpr Index kMaxBlockFloats = 1 << 20;  // of the packed weight, for each thread
// With few tokens packing is much of the work, and a block should not leave L2 before its use.
constexpr Index kShortBlockFloats = 1 << 18;
constexpr Index kMaxCopiedFloats = 16 << 20;
// A weight in place is multiplied in float32, so packing pays sooner where bfloat16 is faster.
constexpr Index kMaxTokensInPlace = 12, kMaxBFloat16TokensInPlace = 7;

struct Grid {
  Index token_parts, column_parts;
};

// Each task then writes one piece of memory, and packs all of x in place of all of dz. With dx to
// make, several tiles of tokens go by its columns.
bool cuts_dweight_by_rows(const Call& call, Product p, Grid grid) {
  if (!p.sums_over_tokens || (call.grad.x && p.tokens > grid.token_parts * kDepth)) return false;
  return min(p.depth, p.columns) >= grid.column_parts * kNrMultiple;
}

// How long the largest task takes.
double work(const Call& call, Product p, Grid grid) {
  const double tokens = ceil_div(p.tokens, grid.token_parts), depth = p.depth;
  const double columns = ceil_div(ceil_div(p.columns, kMaxLanes), grid.column_parts) * kMaxLanes;
  const double shared_row = columns < p.columns ? kSharedRowWork : 0;
  const double wake = grid.token_parts * grid.column_parts > 1 ? kWakeWork : 0;
  const double product = depth * columns * (tokens + kReadWork);
  const double result_work = product + tokens * (columns * kElementWork + shared_row);  // y or dx
  const bool is_forward = !call.grad_out.y;
  if (is_forward) return wake + tokens * depth * kReadWork + result_work;

  const bool by_rows = cuts_dweight_by_rows(call, p, grid);
  const Index dz_parts = by_rows && !call.grad.x ? grid.column_parts : 1;
  const double dz_work = tokens * depth * kElementWork / dz_parts;
  const double packing_x = tokens * (by_rows ? p.columns : columns) * kReadWork;
  const double adding_copies = grid.token_parts > 1 ? depth * columns * kElementWork : 0;
  const double dweight_work =
      product + packing_x + adding_copies + (by_rows ? 0 : depth * shared_row);
  return wake + dz_work + (call.grad.x ? result_work : 0) + (p.sums_over_tokens ? dweight_work : 0);
}

Grid choose_grid(const Call& call, Product p, Index threads) {
  const Index most_parts =
      p.sums_over_tokens ? 1 + kMaxCopiedFloats / (p.depth * p.columns) : threads;
  Grid best = {1, 1};
  for (Index parts = 1; parts <= min(min(threads, most_parts), p.tokens); ++parts) {
    const Grid grid = {parts, threads / parts};
    if (work(call, p, grid) < work(call, p, best)) best = grid;
  }
  return best;
}

}  // namespace

bool repays_packing(FastestArithmetic fastest, const Call& call, Index tokens) {
  const bool bfloat16 = call.bfloat16 && is_bfloat16(fastest.bfloat16);
  return tokens > (bfloat16 ? kMaxBFloat16TokensInPlace : kMaxTokensInPlace) || call.always_int16 ||
         call.always_bfloat16;
}

std::vector<Task> plan_tasks(const Call& call, Product p, Index threads) {
  const Grid grid =
      call.token_parts ? Grid{call.token_parts, call.column_parts} : choose_grid(call, p, threads);
  const Index floats = p.tokens <= grid.token_parts * kDepth ? kShortBlockFloats : kMaxBlockFloats;
  const Index block = min(kMaxBlock, max(1, floats / p.depth / kNrMultiple) * kNrMultiple);
  const bool by_rows = cuts_dweight_by_rows(call, p, grid);
  std::vector<Task> tasks;
  for (Index i = 0; i < grid.token_parts; ++i) {
    for (Index j = 0; j < grid.column_parts; ++j) {
      Task task{};
      task.tokens = range_of({i, grid.token_parts}, p.tokens, 1);
      task.columns = range_of({j, grid.column_parts}, p.columns, kMaxLanes);
      task.outputs =
          by_rows ? range_of({j, grid.column_parts}, p.depth, kMaxLanes) : Range{0, p.depth};
      task.features = by_rows ? Range{0, p.columns} : task.columns;
      task.block = min(block, size(task.columns));
      if (size(task.tokens) && size(task.columns)) tasks.push_back(task);
    }
  }
  return tasks;
}

}  // namespace sase::linear
