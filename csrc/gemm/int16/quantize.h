// Quantising operands to int16, so that their product is as accurate as TF32's.
//
// The operands are equilibrated first. One is divided by its norms across its lines, term by term,
// and the other is multiplied by them, which leaves the product as it was. Summed over the lines of
// the divided operand, the squared error is then at most the same share of TF32's for any data:
// about a half, at the deepest block. That says nothing of a single line, so each has Limits.
#pragma once

#include "gemm/int16/layout.h"
#include "gemm/int16/norms.h"

namespace sase {
namespace {

// No sum can overflow. A block is scaled to a norm of at most kMaxNorm. Rounding moves each of its
// kInt16BlockDepth numbers by at most 1/2, and so the norm by less than 12, and float32's own
// errors add less than 5. By Cauchy-Schwarz, the products of any of two blocks' numbers then sum to
// at most 46,017^2, which is below 2^31. No single number passes kMaxInt16, so each fits 16 bits.
constexpr float kMaxNorm = 46000.f, kMaxInt16 = 32767.f;
static_assert(kInt16BlockDepth * 0.5f * 0.5f < 12 * 12, "rounding moves a norm by less than 12");
static_assert((kMaxNorm + 12 + 5) * (kMaxNorm + 12 + 5) < 0x1p31f);

// The deviation of a block's product is at most this times its two scales: kMaxNorm sqrt(2 / 12).
constexpr float kErrorPerScales = 18780.f;
constexpr float kMaxScale = 0x1p85f;  // beyond which scaling a sum back might overflow

// Beside one huge number the others are rounded away. A line is uniform enough if they still
// average kMinLevels times the scale. At kTf32Levels they lose what TF32 would, and below that
// outliers are looked for.
constexpr float kMinLevels = 700.f, kTf32Levels = 1100.f;
constexpr float kOutlierShare = 0.2f;  // of its line's norm
constexpr int kOutlierSearches = 3;    // one outlier can hide smaller ones

// A block that is beyond them falls back to float32, as does any that holds NaN or inf.
struct Limits {
  bool uniform;
  float max_scale = kMaxScale;
};

constexpr Limits kUniform = {true}, kFinite = {false};

// Sets up to kLanes factors, from `first` on and before `end`. A norm that cannot be divided by
// becomes inf, so that the other operand's blocks fall back.
inline void set_equilibration(Equilibration to, Index first, Index end, Vec norms) {
  const Vec usable = norms < 0x1p120f ? at_least(norms, splat(0x1p-120f)) : splat(kInfinity);
  write_lanes<Float32>(to.norms + first, norms == 0.f ? Vec{} : usable, end - first);
  write_lanes<Float32>(to.inverses + first, norms == 0.f ? Vec{} : 1.f / usable, end - first);
}

// One block of some lines, a lane for each.
struct Statistics {
  Sums sums;
  Vec norms, scales;
  // How many numbers but the largest are nonzero. Counting is slow, so all are taken to be, unless
  // that makes some line look uneven.
  Vec others;

  template <class Lines>
  SASE_INLINE Statistics(const Lines& lines, const Sums& sums_of_lines, Limits limits)
      : sums(sums_of_lines),
        norms(norms_of(lines, sums)),
        scales(at_least(at_least(norms * (1 / kMaxNorm), sums.peak * (1 / kMaxInt16)),
                        splat(__FLT_MIN__))),  // NaN stays
        others(splat(static_cast<float>(lines.depth - 1))) {
    if (limits.uniform && any_lane(has_fewer_levels(kTf32Levels)))
      others = count_nonzero(lines) - 1.f;
  }

  // Whether the others average fewer than `count` times the scale.
  SASE_INLINE Ints has_fewer_levels(float count) const {
    return sums.magnitudes - sums.peak < count * scales * others;
  }

  SASE_INLINE Vec scales_within(Limits limits) const {
    const Ints uneven = limits.uniform ? has_fewer_levels(kMinLevels) : Ints{};
    return ((scales < limits.max_scale) & ~uneven) ? scales : splat(kNotQuantized);
  }
};

// A matrix that stands for its transpose. It has zeros up to whole squares of kLanes by kLanes.
struct Transposed {
  Matrix rows;
};

// One block of a vector of columns, times their factors. It stays in L1 while it is quantised.
struct Strip {
  Vec terms[kInt16BlockDepth];
  Index depth;
  static_assert(kInt16BlockDepth % kLanes == 0, "a Transposed fills whole squares");

  Columns columns() const { return {reinterpret_cast<const float*>(terms), kLanes, kLanes, depth}; }

  // Both take the terms from k on, and give the same sums to the last bit.
  SASE_INLINE Sums fill(Matrix from, Index k, Range lines, const float* factors) {
    const Columns source = {from.at(k, lines.begin), from.row_stride, size(lines), depth};
    return source.sums_of([&](Index i, Vec x)
                              SASE_INLINED { return terms[i] = x * factors[k + i]; });
  }

  SASE_INLINE Sums fill(Transposed from, Index k, Range lines, const float* factors) {
    Sums even{}, odd{};
    for (Index first = 0; first < depth; first += kLanes) {
      const float* source = from.rows.at(lines.begin, k + first);
      const Vec factor = read_lanes<Float32>(factors + k + first, 1, depth - first);
      Vec square[kLanes];
      SASE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(source + i * from.rows.row_stride) * factor;
      transpose_square(square);
      SASE_UNROLL
      for (int i = 0; i < kLanes; ++i) (i % 2 ? odd : even).add(terms[first + i] = square[i]);
    }
    return even.with(odd);
  }
};

// Finds the terms that make some column uneven, as a transformer's outlier features do, and sets
// them to zero.
inline Outliers remove_outliers(Strip& strip, Statistics& statistics) {
  Outliers outliers = {};
  for (int search = 0; search < kOutlierSearches; ++search) {
    const Vec limits = statistics.has_fewer_levels(kTf32Levels) ? kOutlierShare * statistics.norms
                                                                : splat(kInfinity);
    if (outliers.count == Outliers::kCapacity || !any_lane(statistics.sums.peak > limits)) break;
    for (Index k = 0; k < strip.depth && outliers.count < Outliers::kCapacity; ++k) {
      if (!any_lane(magnitude(strip.terms[k]) > limits)) continue;
      outliers.terms[outliers.count++] = static_cast<std::uint16_t>(k);
      strip.terms[k] *= 0.f;  // another column's NaN or inf must still make it fall back
    }
    statistics = Statistics(strip.columns(), plain_sums(strip.columns()), kUniform);
  }
  return outliers;
}

// Adding 1.5 * 2^23 rounds to an integer, which the low 16 bits then hold.
SASE_INLINE Bits to_integers(Vec x, Vec scale) { return (Bits)(x * scale + 12582912.f); }

// Some rows of `from`, times `factors`, become the lines from `first_line` on.
inline void quantize_rows(Int16Matrix to, Index first_line, StridedView from, Index rows,
                          const float* factors, Limits limits) {
  const Matrix pairs = to.pairs();
  for (Index first = 0; first < rows; first += kLanes) {
    const Index count = min(kLanes, rows - first), line = first_line + first;
    each_block(to.depth, [&](Index block, Index k, Index terms) {
      const float* data = from.data + first * from.row_stride + k;
      const Rows<const float*> some = {data, from.row_stride, count, terms, factors + k};
      const Vec scales = Statistics(some, plain_sums(some), limits).scales_within(limits);
      const Vec inverses = 1.f / scales;
      write_lanes<Float32>(to.scales(block) + line, scales, count);
      for (Index i = 0; i < count; ++i) {
        auto* halves = reinterpret_cast<std::uint16_t*>(pairs.at(line + i, 0)) + k;
        const Vec scale = splat(inverses[i]);
        some.each_vector(i, [&](Index j, Vec x) SASE_INLINED {
          store(halves + j, __builtin_convertvector(to_integers(x, scale), Shorts));
        });
      }
    });
  }
}

SASE_INLINE void write_pairs(float* to, Index stride, const Strip& strip, Vec inverses) {
  const auto integers = [&](Index k) SASE_INLINED { return to_integers(strip.terms[k], inverses); };
  for (Index k = 0; k + 1 < strip.depth; k += 2, to += stride) {
    store(to, (Vec)((integers(k) & 0xffffu) | integers(k + 1) << 16));
  }
  if (strip.depth % 2) store(to, (Vec)(integers(strip.depth - 1) & 0xffffu));
}

// Some columns of `from`, a Matrix or a Transposed, likewise. limits_of(block) gives a Limits.
// A vector of columns shares its outliers, and falls back together.
template <class Source, class LimitsOf>
void quantize_columns(Int16Matrix to, Source from, Range columns, const float* factors,
                      LimitsOf limits_of) {
  const Matrix pairs = to.pairs();
  Strip strip;
  each_block(to.depth, [&](Index block, Index k, Index terms) {
    const Limits limits = limits_of(block);
    strip.depth = terms;
    for (Index j = columns.begin; j < columns.end; j += kLanes) {
      const Sums sums = strip.fill(from, k, {j, min(j + kLanes, columns.end)}, factors);
      Statistics statistics(strip.columns(), sums, limits);
      const bool may_have_outliers = limits.uniform && to.layout == Int16Matrix::kInPanels;
      const Outliers outliers = may_have_outliers ? remove_outliers(strip, statistics) : Outliers{};
      const Vec scales = statistics.scales_within(limits);
      const bool in_float32 = any_lane(scales == kNotQuantized);
      store(to.scales(block) + j, in_float32 ? splat(kNotQuantized) : scales);
      store(to.outliers(block) + j, load(&outliers));
      if (!in_float32) write_pairs(pairs.at(k / 2, j), pairs.row_stride, strip, 1.f / scales);
    }
  });
}

inline void quantize_columns(Int16Matrix to, Matrix from, Range columns, const float* factors,
                             Limits limits) {
  quantize_columns(to, from, columns, factors, [=](Index) { return limits; });
}

}  // namespace
}  // namespace sase
