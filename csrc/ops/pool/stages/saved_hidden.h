// What forward keeps for backward, in groups of kGroup tokens. The layout depends on the dtype
// alone. `hidden_layout` in launchers/cpp.py chooses that, and gives the size.
//
// A group has a row for each unit. In bfloat16 these would not give the scores that max and sum go
// with, so a row of floats for each hop follows.
#pragma once

#include "ops/pool/stages/scorer.h"

namespace sase::pool {
namespace {

// One vector of a tile's tokens in some saved rows, which start `offset` into a group. Unless the
// tile starts with a group, the vector's later lanes may lie in the next one.
template <class Type>
class SavedVector {
  using Element = typename Type::Element;

 public:
  SavedVector(const Call& call, const Tile& tile, Index offset, Index first_token)
      : count_(min(tile.count - first_token, kLanes)) {
    const Index token = tile.first + first_token, lane = token % kGroup;
    const auto group = [&](Index start) {
      return static_cast<Element*>(
          (call.out.hidden + (start * saved_per_token(call) + offset)).data);
    };
    first_ = group(token - lane) + lane;
    second_ = group(token - lane + kGroup);
    in_first_ = min(count_, kGroup - lane);
  }

  SASE_INLINE void write(Index row, Vec x) const {
    if (in_first_ == count_) return write_lanes<Type>(first_ + row * kGroup, x, count_);
    float lanes[2 * kLanes] = {};
    store(lanes, x);
    write_lanes<Type>(first_ + row * kGroup, x, in_first_);
    write_lanes<Type>(second_ + row * kGroup, load(lanes + in_first_), count_ - in_first_);
  }

  // Lanes with no token get 0.
  SASE_INLINE Vec read(Index row) const {
    if (in_first_ == count_) return read_lanes<Type>(first_ + row * kGroup, 1, count_);
    typename Type::Packed packed = {};
    load_into(packed, {0, in_first_}, first_ + row * kGroup);
    load_into(packed, {in_first_, count_}, second_ + row * kGroup);
    return Type::widen(packed);
  }

 private:
  Index count_, in_first_;
  Element *first_, *second_;
};

// Calls body(a SavedVector, row, token) for each vector of some rows.
template <class Type, class Body>
SASE_INLINE void each_saved(const Call& call, const Tile& tile, Index offset, Range rows,
                            Body body) {
  for (Index j = 0; j < tile.count; j += kLanes) {
    const SavedVector<Type> saved(call, tile, offset, j);
    for (Index i = rows.begin; i < rows.end; ++i) body(saved, i, j);
  }
}

// The same for some units of both branches.
template <class Body>
SASE_INLINE void each_saved_unit(const Call& call, const Tile& tile, Range units, Body body) {
  with_result_dtype(call.out.hidden.dtype, call.arithmetic, [&](auto type) SASE_INLINED {
    for (Index first = 0; first < call.units; first += call.da) {
      each_saved<decltype(type)>(call, tile, 0, {first + units.begin, first + units.end}, body);
    }
  });
}

inline void save_hidden(const Call& call, const Tile& tile, Matrix u, Range units) {
  each_saved_unit(call, tile, units, [=](const auto& saved, Index i, Index j) SASE_INLINED {
    saved.write(i, load(u.at(i, j)));
  });
}

inline void restore_hidden(const Call& call, const Tile& tile, Matrix u, Range units) {
  each_saved_unit(call, tile, units, [=](const auto& saved, Index i, Index j) SASE_INLINED {
    store(u.at(i, j), saved.read(i));
  });
}

// `s` has a row for each of the hops.
inline void save_scores(const Call& call, const Tile& tile, Matrix s, Range hops) {
  each_saved<Float32>(call, tile, call.units * kGroup, hops,
                      [=](const auto& saved, Index i, Index j)
                          SASE_INLINED { saved.write(i, load(s.at(i - hops.begin, j))); });
}

inline void restore_scores(const Call& call, const Tile& tile, Matrix s, Range hops) {
  each_saved<Float32>(call, tile, call.units * kGroup, hops,
                      [=](const auto& saved, Index i, Index j)
                          SASE_INLINED { store(s.at(i - hops.begin, j), saved.read(i)); });
}

}  // namespace
}  // namespace sase::pool
