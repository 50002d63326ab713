// The layouts that the GEMM reads and writes.
#pragma once

#include "base/check.h"
#include "gemm/types.h"
#include "simd/vectors.h"

namespace sase {
namespace {

// The register tile is kMr rows by kNr columns. It leaves registers for one row of B and a
// broadcast, and has more than the 8 to 10 independent sums that hide the latency of two FMA units.
#if SASE_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kMr = 8, kNrVectors = 3;  // 24 + 3 + 1 of 32 registers
#else
constexpr int kMr = 6, kNrVectors = 2;  // 12 + 2 + 1 of 16 registers
#endif
constexpr Index kNr = kNrVectors * kLanes;
static_assert(kNrMultiple % kNr == 0 && kMrMultiple % kMr == 0 && kMaxLanes % kLanes == 0);

// A matrix whose columns lie along the vector lanes, cut into panels of kNr columns.
struct Matrix {
  float* data;
  Index row_stride, panel_stride;

  float* at(Index row, Index column) const {
    const auto j = static_cast<std::uint64_t>(column);
    return data + row * row_stride + Index(j / kNr) * panel_stride + Index(j % kNr);
  }
  Matrix from_panel(Index column) const { return {at(0, column), row_stride, panel_stride}; }
  Matrix from_row(Index row) const { return {data + row * row_stride, row_stride, panel_stride}; }
};

inline Matrix row_major(float* data, Index stride) { return {data, stride, kNr}; }

// Each panel is contiguous. The spare row keeps panels from sharing cache sets.
inline Matrix panels(float* data, Index rows) {
  return {data, kNr, (round_up(rows, kMaxLanes) + 1) * kNr};
}

// A matrix that is read one element at a time, so that any strides will do.
struct StridedView {
  const float* data;
  Index row_stride, column_stride;

  StridedView from(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// The factor of each row of C. With no values, C is not read.
struct Beta {
  const float* values;
  Index stride;

  Beta from_row(Index row) const { return {values ? values + row * stride : nullptr, stride}; }
};

constexpr float kOne = 1.f;
constexpr Beta kOverwrite = {nullptr, 0}, kAccumulate = {&kOne, 0};

struct ByteRange {
  const char *begin, *end;
};

// Memory that will be read next. The GEMM fetches it into the cache, a little with every step.
struct Prefetch {
  ByteRange *next, *last;
};

// Up to `Capacity` ranges. Those that touch are joined.
template <int Capacity>
class PrefetchList : public Prefetch {
 public:
  PrefetchList() : Prefetch{ranges_, ranges_} {}
  PrefetchList(const PrefetchList&) = delete;

  void add(const void* start, Index bytes) {
    const char* begin = static_cast<const char*>(start);
    if (last == ranges_ || last[-1].end != begin) {
      SASE_CHECK(last < ranges_ + Capacity);
      *last++ = {begin, begin};
    }
    last[-1].end += bytes;
  }

 private:
  ByteRange ranges_[Capacity];
};

}  // namespace
}  // namespace sase
