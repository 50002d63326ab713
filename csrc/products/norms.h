// The sizes of a matrix's lines, which are its rows or its columns, kLanes lines at a time.
#pragma once

#include "products/matrix.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

// One lane for each line. The last two are kept only where a line's evenness is asked for.
struct Sums {
  Vec squares, peak, magnitudes, nonzero;

  template <bool Evenness>
  SASE_INLINE void add(Vec x) {
    const Vec size = magnitude(x);
    squares += x * x;
    peak = at_least(peak, size);
    if constexpr (Evenness) {
      magnitudes += size;
      nonzero = x == 0.f ? nonzero : nonzero + 1.f;
    }
  }

  SASE_INLINE Sums with(const Sums& other) const {
    return {squares + other.squares, at_least(peak, other.peak), magnitudes + other.magnitudes,
            nonzero + other.nonzero};
  }
};

// `count` lines of `depth` numbers. With factors, the k-th number of each is taken times the k-th.
struct Lines {
  const float* data;
  Index stride, count, depth;  // the stride is from row to row
  const float* factors;
};

struct Columns : Lines {
  SASE_INLINE Vec at(Index k) const {
    const Vec x = read_lanes<Float32>(data + k * stride, 1, count);
    return factors ? x * factors[k] : x;
  }

  template <bool Evenness, bool Rescaled = false>
  SASE_INLINE Sums sums(Vec scale = Vec{}) const {
    const auto term = [&](Index k) SASE_INLINED { return Rescaled ? at(k) * scale : at(k); };
    Sums even{}, odd{};  // one alone would wait for its own additions
    for (Index k = 0; k + 1 < depth; k += 2) {
      even.add<Evenness>(term(k));
      odd.add<Evenness>(term(k + 1));
    }
    if (depth % 2) even.add<Evenness>(term(depth - 1));
    return even.with(odd);
  }
};

struct Rows : Lines {
  // The numbers of a row from k on.
  SASE_INLINE Vec at(Index row, Index k) const {
    const Vec x = read_lanes<Float32>(data + row * stride + k, 1, depth - k);
    return factors ? x * read_lanes<Float32>(factors + k, 1, depth - k) : x;
  }

  template <bool Evenness, bool Rescaled = false>
  SASE_INLINE Sums sums(Vec scale = Vec{}) const {
    float squares[kLanes] = {}, peak[kLanes] = {}, magnitudes[kLanes] = {}, nonzero[kLanes] = {};
    for (Index i = 0; i < count; ++i) {
      Sums row{};
      for (Index k = 0; k < depth; k += kLanes) {
        row.add<Evenness>(Rescaled ? at(i, k) * scale[i] : at(i, k));
      }
      squares[i] = sum_lanes(row.squares), peak[i] = max_lanes(row.peak);
      if (Evenness) magnitudes[i] = sum_lanes(row.magnitudes), nonzero[i] = sum_lanes(row.nonzero);
    }
    return {load(squares), load(peak), load(magnitudes), load(nonzero)};
  }
};

// Euclidean norms. Not finite for a line that holds NaN or inf.
template <class Some>
SASE_INLINE Vec norms_of(const Some& lines, const Sums& sums) {
  const Vec peak = sums.peak;
  const Ints squares_leave_the_range = (peak > 0x1p50f) | ((peak < 0x1p-50f) & (peak != 0.f));
  if (!any_lane(squares_leave_the_range)) return square_root(sums.squares);
  const Vec unit = at_most(at_least(peak, splat(__FLT_MIN__)), splat(0x1p126f));
  return square_root(lines.template sums<false, true>(1.f / unit).squares) * unit;
}

template <class Some>
SASE_INLINE Vec norms_of(const Some& lines) {
  return norms_of(lines, lines.template sums<false>());
}

// Those of kLanes columns or rows, or of fewer just before `end`, of a matrix with contiguous rows.
inline Vec column_norms(Scalars from, Index first, Index end, Index rows) {
  const Index count = least(kLanes, end - first);
  return norms_of(Columns{{from.data + first, from.row_stride, count, rows, nullptr}});
}

inline Vec row_norms(Scalars from, Index first, Index end, Index columns) {
  const Index count = least(kLanes, end - first), stride = from.row_stride;
  return norms_of(Rows{{from.data + first * stride, stride, count, columns, nullptr}});
}

}  // namespace
}  // namespace sase
