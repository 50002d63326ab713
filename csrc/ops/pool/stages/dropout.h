// Dropout as a hash of seed, token and column: the same draw as sase_fast/_core/dropout.py.
#pragma once

#include "ops/pool/stages/tile.h"

namespace sase::pool {
namespace {

enum DropoutSite { kInputDropout, kActivationDropout, kGateDropout };

class Dropout {
 public:
  Dropout(const Call& call, const Tile& tile, DropoutSite site)
      : rate_(site == kInputDropout ? call.input_drop : call.hidden_drop),
        scale_(rate_ < kWhole ? float(kWhole) / float(kWhole - rate_) : 0.f) {
    if (!active()) return;
    const auto seed = static_cast<std::uint32_t>(call.in.seeds[site]);
    for (Index i = 0; i < tile.lanes; ++i) {
      keys_[i] =
          i < tile.count ? mix(mix(static_cast<std::uint32_t>(row_of(call, tile, i))) ^ seed) : 0;
    }
  }

  bool active() const { return rate_ > 0; }

  // The factors, 0 or 1 / (1 - p), of one unit for the tokens from `token` on.
  SASE_INLINE Vec over_tokens(Index unit, Index token) const {
    return factors(load<Bits>(keys_ + token), Bits{} + static_cast<std::uint32_t>(unit));
  }

  // x is tokens by columns.
  void apply(Matrix x, Index tokens, Range range) const {
    if (!active()) return;
    for (Index j = range.begin; j < range.end; j += kLanes) {
      const Bits columns = (Bits)lane_numbers() + static_cast<std::uint32_t>(j);
      for (Index i = 0; i < tokens; ++i) {
        store(x.at(i, j), load(x.at(i, j)) * factors(Bits{} + keys_[i], columns));
      }
    }
  }

 private:
  static constexpr Index kWhole = 1 << 24;

  template <class T>
  static SASE_INLINE T mix(T x) {
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
  }

  SASE_INLINE Vec factors(Bits keys, Bits columns) const {
    const Ints draw = (Ints)(mix(keys + columns * 0x61c88647u) >> 8);
    return draw < static_cast<std::int32_t>(rate_) ? Vec{} : splat(scale_);
  }

  const Index rate_;
  const float scale_;
  std::uint32_t keys_[kTile];
};

}  // namespace
}  // namespace sase::pool
