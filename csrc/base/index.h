// Indices and ranges.
//
// Headers that both the drivers and the kernels include hold plain data and static functions only.
// An inline function would be compiled once for each instruction set, and the linker could then
// give the AVX copy to a CPU without it.
#pragma once

#include <cstdint>

namespace sase {

using Index = std::int64_t;

static constexpr Index min(Index a, Index b) { return a < b ? a : b; }
static constexpr Index max(Index a, Index b) { return a < b ? b : a; }
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
  Index begin, end;
};

static constexpr Index size(Range range) { return range.end - range.begin; }

// One thread's part of some work.
struct ThreadShare {
  Index part, parts;
};

// That part of an axis which is cut at multiples of `granule`.
static constexpr Range range_of(ThreadShare share, Index extent, Index granule) {
  const Index granules = ceil_div(extent, granule);
  return {min(granules * share.part / share.parts * granule, extent),
          min(granules * (share.part + 1) / share.parts * granule, extent)};
}

}  // namespace sase
