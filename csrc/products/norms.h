// The sizes of a matrix's lines, which are its rows or its columns, kLanes lines at a time.
#pragma once

#include "products/matrix.h"
#include "simd/dtypes.h"

namespace sase {
namespace {

// One lane for each line. The last two are kept only where a line's evenness is asked for.
struct Sums {
  Vec squares, peak, magnitudes;
  Ints nonzero;

  template <bool Evenness>
  SASE_INLINE void add(Vec x) {
    const Vec size = magnitude(x);
    squares += x * x;
    peak = at_least(peak, size);
    if constexpr (Evenness) {
      magnitudes += size;
      nonzero -= x != 0.f;  // a true lane is -1
    }
  }

  SASE_INLINE Sums with(const Sums& other) const {
    return {squares + other.squares, at_least(peak, other.peak), magnitudes + other.magnitudes,
            nonzero + other.nonzero};
  }
};

// Calls body(lanes), with a constant for a whole vector. Loops in it then have nothing to test.
template <class Body>
SASE_INLINE void with_lanes(Index count, Body body) {
  count >= kLanes ? body(Index{kLanes}) : body(count);
}

// The factors of numbers that are taken as they are.
struct Ones {};

SASE_INLINE Vec times_one_factor(Vec x, Ones, Index) { return x; }
SASE_INLINE Vec times_one_factor(Vec x, const float* factors, Index k) { return x * factors[k]; }

SASE_INLINE Vec times_factors(Vec x, Ones, Index, Index) { return x; }
SASE_INLINE Vec times_factors(Vec x, const float* factors, Index k, Index lanes) {
  return x * read_lanes<Float32>(factors + k, 1, lanes);
}

// `count` lines of `depth` numbers. The k-th number of each is taken times the k-th factor.
template <class Factors>
struct Lines {
  const float* data;
  Index stride, count, depth;  // the stride is from row to row
  Factors factors;
};

template <class Factors>
struct Columns : Lines<Factors> {
  // The k-th number of the first `lanes` columns.
  SASE_INLINE Vec at(Index k, Index lanes) const {
    const Vec x = read_lanes<Float32>(this->data + k * this->stride, 1, lanes);
    return times_one_factor(x, this->factors, k);
  }

  template <bool Evenness, bool Rescaled = false>
  SASE_INLINE Sums sums(Vec scale = Vec{}) const {
    const Index terms = this->depth;
    Sums even{}, odd{};  // one alone would wait for its own additions
    with_lanes(this->count, [&](Index lanes) SASE_INLINED {
      const auto term = [&](Index k)
                            SASE_INLINED { return Rescaled ? at(k, lanes) * scale : at(k, lanes); };
      for (Index k = 0; k + 1 < terms; k += 2) {
        even.add<Evenness>(term(k));
        odd.add<Evenness>(term(k + 1));
      }
      if (terms % 2) even.add<Evenness>(term(terms - 1));
    });
    return even.with(odd);
  }
};

template <class Factors>
struct Rows : Lines<Factors> {
  // Calls body(k, the row's numbers from k on) for each vector of a row.
  template <class Body>
  SASE_INLINE void each_vector(Index row, Body body) const {
    const Lines<Factors> lines = *this;  // which the body's stores cannot change
    const auto visit = [&](Index k, Index lanes) SASE_INLINED {
      const Vec x = read_lanes<Float32>(lines.data + row * lines.stride + k, 1, lanes);
      body(k, times_factors(x, lines.factors, k, lanes));
    };
    Index k = 0;
    for (; k + kLanes <= lines.depth; k += kLanes) visit(k, kLanes);
    if (k < lines.depth) visit(k, lines.depth - k);
  }

  template <bool Evenness, bool Rescaled = false>
  SASE_INLINE Sums sums(Vec scale = Vec{}) const {
    float squares[kLanes] = {}, peak[kLanes] = {}, magnitudes[kLanes] = {};
    std::int32_t nonzero[kLanes] = {};
    for (Index i = 0; i < this->count; ++i) {
      Sums row{};
      each_vector(
          i, [&](Index, Vec x) SASE_INLINED { row.add<Evenness>(Rescaled ? x * scale[i] : x); });
      squares[i] = sum_lanes(row.squares), peak[i] = max_lanes(row.peak);
      if (!Evenness) continue;
      magnitudes[i] = sum_lanes(row.magnitudes);
      nonzero[i] = static_cast<std::int32_t>(sum_lanes(__builtin_convertvector(row.nonzero, Vec)));
    }
    return {load(squares), load(peak), load(magnitudes), load<Ints>(nonzero)};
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
  return norms_of(Columns<Ones>{{from.data + first, from.row_stride, count, rows, {}}});
}

inline Vec row_norms(Scalars from, Index first, Index end, Index columns) {
  const Index count = least(kLanes, end - first), stride = from.row_stride;
  return norms_of(Rows<Ones>{{from.data + first * stride, stride, count, columns, {}}});
}

}  // namespace
}  // namespace sase
