// The layouts that a product reads and writes.
#pragma once

#include "simd/vectors.h"

namespace sase {
namespace {

// The register tile is kRows by kVectors accumulators. It leaves room for one row of B and a
// broadcast, and has more than the 8 to 10 independent sums that hide the latency of two FMA units.
#if SASE_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRows = 8, kVectors = 3;  // 24 + 3 + 1 of 32 registers
#else
constexpr int kRows = 6, kVectors = 2;  // 12 + 2 + 1 of 16 registers
#endif
constexpr Index kPanel = kVectors * kLanes;
static_assert(kPanelMultiple % kPanel == 0 && kTile % kPanel == 0 && kGroup % kLanes == 0);
static_assert(kRowMultiple % kRows == 0);

constexpr Index size(Range range) { return range.end - range.begin; }

// A matrix whose columns lie along the vector lanes, cut into panels of kPanel columns.
struct Matrix {
  float* data;
  Index row_stride, panel_stride;

  float* at(Index row, Index column) const {
    const auto j = static_cast<std::uint64_t>(column);
    return data + row * row_stride + Index(j / kPanel) * panel_stride + Index(j % kPanel);
  }
  Matrix from_panel(Index column) const { return {at(0, column), row_stride, panel_stride}; }
  Matrix from_row(Index row) const { return {data + row * row_stride, row_stride, panel_stride}; }
};

inline Matrix row_major(float* data, Index stride = kRowStride) { return {data, stride, kPanel}; }

// Each panel is contiguous. The spare row keeps panels from sharing cache sets.
inline Matrix panels(float* data, Index rows) {
  return {data, kPanel, (round_up(rows, kGroup) + 1) * kPanel};
}

// A matrix read one element at a time, so that weights are used where they lie.
struct Scalars {
  const float* data;
  Index row_stride, column_stride;
};

// C becomes weight[row] C + A B. With no weights, C is not read.
struct Keep {
  const float* weight;
  Index stride;
};

struct Bytes {
  const char *begin, *end;
};

// Memory that will be read next. A product fetches it into the cache, a little with every step.
struct Ahead {
  Bytes *next, *last;
};

constexpr float kOne = 1.f;
constexpr Keep kOverwrite = {nullptr, 0}, kAdd = {&kOne, 0};

}  // namespace
}  // namespace sase
