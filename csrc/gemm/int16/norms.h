// The sizes of a matrix's lines, which are its rows or its columns, kLanes lines at a time.
#pragma once

#include "gemm/views.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

// One lane for each line.
struct Sums {
  Vec squares, peak, magnitudes;

  SASE_INLINE void add(Vec x) {
    const Vec size = magnitude(x);
    squares += unfused(x * x);
    peak = at_least(peak, size);
    magnitudes += size;
  }

  SASE_INLINE Sums with(const Sums& other) const {
    return {squares + other.squares, at_least(peak, other.peak), magnitudes + other.magnitudes};
  }
};

// Calls body(lanes), with a constant for a whole vector. Loops in it then have nothing to test.
template <class Body>
SASE_INLINE void with_lanes(Index count, Body body) {
  if (count >= kLanes) {
    body(Index{kLanes});
  } else {
    body(count);
  }
}

// `count` columns of `depth` numbers.
struct Columns {
  const float* data;
  Index stride, count, depth;  // the stride is from row to row

  // The sums of change(k, the columns' k-th numbers).
  template <class Change>
  SASE_INLINE Sums sums_of(Change change) const {
    const Columns columns = *this;  // which the stores of `change` cannot touch
    Sums even{}, odd{};             // one alone would wait for its own additions
    with_lanes(count, [&](Index lanes) SASE_INLINED {
      const auto term = [&](Index k) SASE_INLINED {
        return change(k, read_lanes<Float32>(columns.data + k * columns.stride, 1, lanes));
      };
      for (Index k = 0; k + 1 < columns.depth; k += 2) {
        even.add(term(k));
        odd.add(term(k + 1));
      }
      if (columns.depth % 2) even.add(term(columns.depth - 1));
    });
    return even.with(odd);
  }

  Vec scaled_squares(Vec scales) const {
    return sums_of([=](Index, Vec x) SASE_INLINED { return x * scales; }).squares;
  }
};

// The factors of numbers that are taken as they are.
struct Ones {};

SASE_INLINE Vec times_factors(Vec x, Ones, Index, Index) { return x; }
SASE_INLINE Vec times_factors(Vec x, const float* factors, Index k, Index lanes) {
  return x * read_lanes<Float32>(factors + k, 1, lanes);
}

// `count` rows of `depth` numbers. The k-th number of each is taken times the k-th factor.
template <class Factors>
struct Rows {
  const float* data;
  Index stride, count, depth;
  Factors factors;

  // Calls body(k, the row's numbers from k on) for each vector of a row.
  template <class Body>
  SASE_INLINE void each_vector(Index row, Body body) const {
    const Rows rows = *this;  // which the body's stores cannot touch
    const auto visit = [&](Index k, Index lanes) SASE_INLINED {
      const Vec x = read_lanes<Float32>(rows.data + row * rows.stride + k, 1, lanes);
      body(k, times_factors(x, rows.factors, k, lanes));
    };
    Index k = 0;
    for (; k + kLanes <= rows.depth; k += kLanes) visit(k, kLanes);
    if (k < rows.depth) visit(k, rows.depth - k);
  }

  // The sums of change(i, some numbers of the i-th row).
  template <class Change>
  SASE_INLINE Sums sums_of(Change change) const {
    Vec squares[kLanes], peak[kLanes], magnitudes[kLanes];
    for (Index i = 0; i < kLanes; ++i) {
      Sums row{};
      if (i < count) each_vector(i, [&](Index, Vec x) SASE_INLINED { row.add(change(i, x)); });
      squares[i] = row.squares, peak[i] = row.peak, magnitudes[i] = row.magnitudes;
    }
    return {reduce_each(squares, Plus{}), reduce_each(peak, Larger{}),
            reduce_each(magnitudes, Plus{})};
  }

  Vec scaled_squares(Vec scales) const {
    return sums_of([=](Index i, Vec x) SASE_INLINED { return x * scales[i]; }).squares;
  }
};

// Lines are Columns or Rows.
template <class Lines>
SASE_INLINE Sums plain_sums(const Lines& lines) {
  return lines.sums_of([](Index, Vec x) SASE_INLINED { return x; });
}

template <class Lines>
Vec count_nonzero(const Lines& lines) {
  const auto one_if_nonzero = [](Index, Vec x)
                                  SASE_INLINED { return x == 0.f ? Vec{} : splat(1.f); };
  return lines.sums_of(one_if_nonzero).magnitudes;
}

// Euclidean norms. Not finite for a line that holds NaN or inf.
template <class Lines>
SASE_INLINE Vec norms_of(const Lines& lines, const Sums& sums) {
  const Vec peak = sums.peak;
  const Ints squares_leave_the_range = (peak > 0x1p50f) | ((peak < 0x1p-50f) & (peak != 0.f));
  if (!any_lane(squares_leave_the_range)) return square_root(sums.squares);
  const Vec unit = at_most(at_least(peak, splat(__FLT_MIN__)), splat(0x1p126f));
  return square_root(lines.scaled_squares(1.f / unit)) * unit;
}

template <class Lines>
SASE_INLINE Vec norms_of(const Lines& lines) {
  return norms_of(lines, plain_sums(lines));
}

// Those of kLanes columns or rows, or of fewer just before `end`, of a matrix with contiguous rows.
inline Vec column_norms(StridedView from, Index first, Index end, Index rows) {
  const Index count = min(kLanes, end - first);
  return norms_of(Columns{from.data + first, from.row_stride, count, rows});
}

inline Vec row_norms(StridedView from, Index first, Index end, Index columns) {
  const Index count = min(kLanes, end - first), stride = from.row_stride;
  return norms_of(Rows<Ones>{from.data + first * stride, stride, count, columns, {}});
}

}  // namespace
}  // namespace sase
