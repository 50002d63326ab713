// What forward keeps for backward, in groups of kGroup tokens. The layout depends on the dtype
// alone. `hidden_layout` in launchers/cpp.py chooses that, and gives the size.
//
// A group has a row for each unit. In bfloat16 these would not give the scores that max and sum go
// with, so a row of floats for each hop follows.
#pragma once

#include "ops/pool/stages/scorer.h"

namespace sase::pool {
namespace {

// Calls body(address, row, token) for each vector of some rows, which start `offset` into a group.
template <class Element, class Body>
SASE_INLINE void each_saved(const Call& call, const Tile& tile, Index offset, Range rows,
                            Index tokens, Body body) {
  for (Index j = 0; j < tokens; j += kLanes) {
    const Index lane = j % kGroup;
    const TypedPointer group = call.out.hidden + (tile.first + j - lane) * saved_per_token(call);
    Element* first = static_cast<Element*>((group + offset).data) + lane;
    for (Index i = rows.begin; i < rows.end; ++i) body(first + i * kGroup, i, j);
  }
}

// Calls body(dtype, address, unit, token) for some units of both branches.
template <class Body>
SASE_INLINE void each_saved_unit(const Call& call, const Tile& tile, Range units, Index tokens,
                                 Body body) {
  with_result_dtype(call.out.hidden.dtype, call.arithmetic, [&](auto type) SASE_INLINED {
    for (Index first = 0; first < call.units; first += call.da) {
      each_saved<typename decltype(type)::Element>(
          call, tile, 0, {first + units.begin, first + units.end}, tokens,
          [&](auto* saved, Index i, Index j) SASE_INLINED { body(type, saved, i, j); });
    }
  });
}

inline void save_hidden(const Call& call, const Tile& tile, Matrix u, Range units) {
  const Index count = tile.count;
  each_saved_unit(call, tile, units, tile.lanes,
                  [=](auto type, auto* to, Index i, Index j) SASE_INLINED {
                    store(to, type.narrow(first_lanes(load(u.at(i, j)), count - j, 0.f)));
                  });
}

inline void restore_hidden(const Call& call, const Tile& tile, Matrix u, Range units) {
  each_saved_unit(call, tile, units, tile.count,
                  [=](auto type, auto* from, Index i, Index j) SASE_INLINED {
                    store(u.at(i, j), read_lanes<decltype(type)>(from, 1, kLanes));
                  });
}

// `s` has a row for each of the hops.
inline void save_scores(const Call& call, const Tile& tile, Matrix s, Range hops) {
  each_saved<float>(call, tile, call.units * kGroup, hops, tile.lanes,
                    [&](float* to, Index i, Index j) {
                      store(to, first_lanes(load(s.at(i - hops.begin, j)), tile.count - j, 0.f));
                    });
}

inline void restore_scores(const Call& call, const Tile& tile, Matrix s, Range hops) {
  each_saved<float>(
      call, tile, call.units * kGroup, hops, tile.count,
      [&](float* from, Index i, Index j) { store(s.at(i - hops.begin, j), load(from)); });
}

}  // namespace
}  // namespace sase::pool
