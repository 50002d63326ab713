// The dropout of one tile's tokens.
#pragma once

#include "ops/pool/stages/tile.h"
#include "simd/dropout.h"

namespace sase::pool {
namespace {

enum DropoutSite { kInputDropout, kActivationDropout, kGateDropout };

class Dropout {
 public:
  Dropout(const Call& call, const Tile& tile, DropoutSite site)
      : hash_(site == kInputDropout ? call.input_drop : call.hidden_drop,
              call.in.seeds ? call.in.seeds + site : nullptr) {
    for (Index i = 0; active() && i < tile.lanes; ++i) {
      keys_[i] = i < tile.count ? hash_.key(row_of(call, tile, i)) : 0;
    }
  }

  bool active() const { return hash_.active(); }

  // The factors, 0 or 1 / (1 - p), of one unit for the tokens from `token` on.
  SASE_INLINE Vec over_tokens(Index unit, Index token) const {
    return hash_.factors(load<Bits>(keys_ + token), Bits{} + static_cast<std::uint32_t>(unit));
  }

  // x is tokens by columns.
  void apply(Matrix x, Index tokens, Range range) const {
    if (!active()) return;
    for (Index j = range.begin; j < range.end; j += kLanes) {
      for (Index i = 0; i < tokens; ++i) {
        store(x.at(i, j), load(x.at(i, j)) * hash_.along_row(keys_[i], j));
      }
    }
  }

 private:
  const DropoutHash hash_;
  std::uint32_t keys_[kTile];
};

}  // namespace
}  // namespace sase::pool
