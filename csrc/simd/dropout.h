// Dropout as a hash of seed, token and column: the same draw as sase_fast/_core/dropout.py.
#pragma once

#include "simd/vectors.h"

namespace sase {
namespace {

class DropoutHash {
 public:
  // The rate is in units of 2^-24.
  DropoutHash(Index rate, const Index* seed)
      : rate_(static_cast<std::int32_t>(rate)),
        seed_(rate ? static_cast<std::uint32_t>(*seed) : 0),
        scale_(rate < kWhole ? float(kWhole) / float(kWhole - rate) : 0.f) {}

  bool active() const { return rate_ > 0; }

  SASE_INLINE std::uint32_t key(Index token) const {
    return mix(mix(static_cast<std::uint32_t>(token)) ^ seed_);
  }

  // 0 or 1 / (1 - p), for each lane's token and column.
  SASE_INLINE Vec factors(Bits keys, Bits columns) const {
    return (Ints)(mix(keys + columns * 0x61c88647u) >> 8) < rate_ ? Vec{} : splat(scale_);
  }

  // Those of one token's columns from this one on.
  SASE_INLINE Vec along_row(std::uint32_t token_key, Index column) const {
    return factors(Bits{} + token_key, (Bits)lane_numbers() + static_cast<std::uint32_t>(column));
  }

 private:
  static constexpr Index kWhole = 1 << 24;

  template <class T>
  static SASE_INLINE T mix(T x) {
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
  }

  std::int32_t rate_;
  std::uint32_t seed_;
  float scale_;
};

}  // namespace
}  // namespace sase
