// Rounding operands to 16-bit integers, so that their product is as accurate as TF32's.
//
// The operands are balanced first. One is divided by its norms across its lines, term by term, and
// the other is multiplied by them, which leaves the product as it was. Summed over the lines of the
// divided operand, the squared error is then at most the same share of TF32's for any data: about
// a half, at the deepest block. That says nothing of a single line, so each must meet a Standard.
#pragma once

#include "products/norms.h"
#include "products/rounded.h"

namespace sase {
namespace {

// No sum can overflow. A block is scaled to a norm of at most kLongest. Rounding moves each of its
// kRoundedDepth numbers by at most 1/2, and so the norm by less than 12, and float32's own errors
// add less than 5. By Cauchy-Schwarz, the products of any of two blocks' numbers then sum to at
// most 46,017^2, which is below 2^31. No single number passes kLargest, so each fits 16 bits.
constexpr float kLongest = 46000.f, kLargest = 32767.f;
static_assert(kRoundedDepth * 0.5f * 0.5f < 12 * 12, "rounding moves a norm by less than 12");
static_assert((kLongest + 12 + 5) * (kLongest + 12 + 5) < 0x1p31f);

// The deviation of a block's product is at most this times its two steps: kLongest sqrt(2 / 12).
constexpr float kErrorPerSteps = 18780.f;
constexpr float kCoarsestStep = 0x1p85f;  // beyond which scaling a sum back might overflow

// Beside one huge number the others are rounded away. A line is even enough if they still average
// kFewestSteps. At kTf32Steps they lose what TF32 would, and below that spikes are looked for.
constexpr float kFewestSteps = 700.f, kTf32Steps = 1100.f;
constexpr float kSpike = 0.2f;     // of its line's norm
constexpr int kSpikeSearches = 3;  // one spike can hide smaller ones

// A block that fails it is refused, as is any that holds NaN or inf.
struct Standard {
  bool even;
  float coarsest_step = kCoarsestStep;
};

constexpr Standard kEven = {true}, kFinite = {false};

// Sets up to kLanes factors, from `first` on and before `end`. A norm that cannot be divided by
// becomes inf, so that the other operand's blocks are refused.
inline void set_balance(Balance to, Index first, Index end, Vec norms) {
  const Vec usable = norms < 0x1p120f ? at_least(norms, splat(0x1p-120f)) : splat(kInfinity);
  write_lanes<Float32>(to.norms + first, norms == 0.f ? Vec{} : usable, end - first);
  write_lanes<Float32>(to.inverses + first, norms == 0.f ? Vec{} : 1.f / usable, end - first);
}

// One block of some lines, a lane for each.
struct Measured {
  Sums sums;
  Vec norms, steps;
  // How many numbers but the largest are nonzero. Counting is slow, so all are taken to be, unless
  // that makes some line look uneven.
  Vec others;

  template <class Lines>
  SASE_INLINE Measured(const Lines& lines, const Sums& sums_of_lines, Standard standard)
      : sums(sums_of_lines),
        norms(norms_of(lines, sums)),
        steps(at_least(at_least(norms * (1 / kLongest), sums.peak * (1 / kLargest)),
                       splat(__FLT_MIN__))),  // NaN stays
        others(splat(static_cast<float>(lines.depth - 1))) {
    if (standard.even && any_lane(has_fewer_steps(kTf32Steps))) others = count_nonzero(lines) - 1.f;
  }

  // Whether the others average fewer than `count` steps.
  SASE_INLINE Ints has_fewer_steps(float count) const {
    return sums.magnitudes - sums.peak < count * steps * others;
  }

  SASE_INLINE Vec steps_by(Standard standard) const {
    const Ints uneven = standard.even ? has_fewer_steps(kFewestSteps) : Ints{};
    return ((steps < standard.coarsest_step) & ~uneven) ? steps : splat(kRefused);
  }
};

// A matrix that stands for its transpose. It has zeros up to whole squares of kLanes by kLanes.
struct Transposed {
  Matrix rows;
};

// One block of a vector of columns, times their factors. It stays in L1 while it is rounded.
struct Strip {
  Vec terms[kRoundedDepth];
  Index depth;
  static_assert(kRoundedDepth % kLanes == 0, "a Transposed fills whole squares");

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
inline Spikes leave_out_spikes(Strip& strip, Measured& measured) {
  Spikes spikes = {};
  for (int search = 0; search < kSpikeSearches; ++search) {
    const Vec limits =
        measured.has_fewer_steps(kTf32Steps) ? kSpike * measured.norms : splat(kInfinity);
    if (spikes.count == Spikes::kMost || !any_lane(measured.sums.peak > limits)) break;
    for (Index k = 0; k < strip.depth && spikes.count < Spikes::kMost; ++k) {
      if (!any_lane(magnitude(strip.terms[k]) > limits)) continue;
      spikes.terms[spikes.count++] = static_cast<std::uint16_t>(k);
      strip.terms[k] *= 0.f;  // another column's NaN or inf must still be refused
    }
    measured = Measured(strip.columns(), plain_sums(strip.columns()), kEven);
  }
  return spikes;
}

// Adding 1.5 * 2^23 rounds to an integer, which the low 16 bits then hold.
SASE_INLINE Bits to_integers(Vec x, Vec scale) { return (Bits)(x * scale + 12582912.f); }

// Some rows of `from`, times `factors`, become the lines from `first_line` on.
inline void round_rows(Rounded to, Index first_line, Scalars from, Index rows, const float* factors,
                       Standard standard) {
  const Matrix pairs = to.pairs();
  for (Index first = 0; first < rows; first += kLanes) {
    const Index count = least(kLanes, rows - first), line = first_line + first;
    each_block(to.depth, [&](Index block, Index k, Index terms) {
      const float* data = from.data + first * from.row_stride + k;
      const Rows<const float*> some = {data, from.row_stride, count, terms, factors + k};
      const Vec steps = Measured(some, plain_sums(some), standard).steps_by(standard);
      const Vec scales = 1.f / steps;
      write_lanes<Float32>(to.steps(block) + line, steps, count);
      for (Index i = 0; i < count; ++i) {
        auto* halves = reinterpret_cast<std::uint16_t*>(pairs.at(line + i, 0)) + k;
        const Vec scale = splat(scales[i]);
        some.each_vector(i, [&](Index j, Vec x) SASE_INLINED {
          store(halves + j, __builtin_convertvector(to_integers(x, scale), Shorts));
        });
      }
    });
  }
}

SASE_INLINE void write_pairs(float* to, Index stride, const Strip& strip, Vec scales) {
  const auto integers = [&](Index k) SASE_INLINED { return to_integers(strip.terms[k], scales); };
  for (Index k = 0; k + 1 < strip.depth; k += 2, to += stride) {
    store(to, (Vec)((integers(k) & 0xffffu) | integers(k + 1) << 16));
  }
  if (strip.depth % 2) store(to, (Vec)(integers(strip.depth - 1) & 0xffffu));
}

// Some columns of `from`, a Matrix or a Transposed, likewise. standard_of(block) gives a Standard.
// A vector of columns shares its spikes, and is refused together.
template <class Source, class StandardOf>
void round_columns(Rounded to, Source from, Range columns, const float* factors,
                   StandardOf standard_of) {
  const Matrix pairs = to.pairs();
  Strip strip;
  each_block(to.depth, [&](Index block, Index k, Index terms) {
    const Standard standard = standard_of(block);
    strip.depth = terms;
    for (Index j = columns.begin; j < columns.end; j += kLanes) {
      const Sums sums = strip.fill(from, k, {j, least(j + kLanes, columns.end)}, factors);
      Measured measured(strip.columns(), sums, standard);
      const bool may_have_spikes = standard.even && to.layout == Rounded::kInPanels;
      const Spikes spikes = may_have_spikes ? leave_out_spikes(strip, measured) : Spikes{};
      const Vec steps = measured.steps_by(standard);
      const bool refused = any_lane(steps == kRefused);
      store(to.steps(block) + j, refused ? splat(kRefused) : steps);
      store(to.spikes(block) + j, load(&spikes));
      if (!refused) write_pairs(pairs.at(k / 2, j), pairs.row_stride, strip, 1.f / steps);
    }
  });
}

inline void round_columns(Rounded to, Matrix from, Range columns, const float* factors,
                          Standard standard) {
  round_columns(to, from, columns, factors, [=](Index) { return standard; });
}

}  // namespace
}  // namespace sase
