// From tokens to scores, for forward and backward alike. Tokens lie along the vector lanes, so the
// weights are the broadcast operand and are never packed or cached.
#pragma once

#include "dropout.h"
#include "maths.h"

namespace sase {
namespace {

// Calls body(row, token) for each vector of a matrix of rows by tokens, panel by panel.
template <class Body>
SASE_INLINE void each_vector(Index rows, Index tokens, Body body) {
  for (Index j = 0; j < tokens; j += kLanes) {
    for (Index i = 0; i < rows; ++i) body(i, j);
  }
}

struct Scorer {
  const Call& call;
  const Tile& tile;
  const Matrix x, xt;  // the scorer's copy of h
  const Matrix v;      // what is pooled: x itself, unless values or input dropout part them
  const Matrix u;      // the activation's rows, then the gate's
  const Matrix t;      // T: u itself, unless there is a gate or dropout
  const Matrix s;

  Scorer(const Call& c, const Tile& tokens, const Scratch& scratch)
      : call(c),
        tile(tokens),
        x(panels(scratch.x, kTile)),
        xt(panels(scratch.xt, c.d)),
        v(c.at.values || c.input_drop ? panels(scratch.v, kTile) : x),
        u(panels(scratch.u, c.units)),
        t(c.at.wg || c.hidden_drop ? panels(scratch.t, c.da) : u),
        s(row_major(scratch.s)) {}

  void read_inputs() const {
    read_tokens(x, tile, call.at.h, call.dtype, call.h, call.d);
    Dropout(call, tile, kInputStream).apply(x, tile.count, call.d);
    if (call.at.values) {
      read_tokens(v, tile, call.at.values, call.dtype, call.values, call.dv);
    } else if (call.input_drop) {
      read_tokens(v, tile, call.at.h, call.dtype, call.h, call.d);
    }
  }

  // tanh(w1 h^T + b1), and sigmoid(wg h^T + bg) below it.
  void project() const {
    transpose(xt, x, tile.lanes, call.d);
    if (call.relu) {
      branch(u, call.at.w1, call.at.b1, [](Vec z) { return relu(z); });
    } else {
      branch(u, call.at.w1, call.at.b1, [](Vec z) { return tanh(z); });
    }
    if (call.at.wg) {
      branch(u.from_row(call.da), call.at.wg, call.at.bg, [](Vec z) { return sigmoid(z); });
    }
  }

  // T = dropout(activation) dropout(gate).
  void combine() const {
    if (t.data == u.data) return;
    const Dropout first(call, tile, kActivationStream), second(call, tile, kGateStream);
    const bool gated = call.at.wg;
    each_vector(call.da, tile.count, [&](Index i, Index j) {
      Vec product = load(u.at(i, j));
      if (first.active()) product *= first.over_tokens(i, j);
      if (gated) product *= load(u.at(call.da + i, j));
      if (gated && second.active()) product *= second.over_tokens(i, j);
      store(t.at(i, j), product);
    });
  }

  // S = w2 T + b2, for `hops` hops from `hop` on.
  void score(Index hop, Index hops) const {
    multiply(s, kOverwrite, {call.at.w2 + hop * call.da, call.da, 1}, t, {hops, lanes(), call.da});
    if (!call.at.b2) return;
    for (Index i = 0; i < hops; ++i) {
      for (Index j = 0; j < tile.count; ++j) s.data[i * kRowStride + j] += call.at.b2[hop + i];
    }
  }

  // The saved layout depends on neither the thread count nor the instruction set.
  void save_hidden() const {
    each_vector(call.units, tile.lanes, [&](Index i, Index j) {
      store(saved(i, j), first_lanes(load(u.at(i, j)), tile.count - j, 0.f));
    });
  }

  void restore_hidden() const {
    each_vector(call.units, tile.count,
                [&](Index i, Index j) { store(u.at(i, j), load(saved(i, j))); });
  }

  Index lanes() const { return round_up(tile.count, kLanes); }

 private:
  float* saved(Index unit, Index token) const {
    const Index lane = token % kGroup;
    return call.at.hidden + (tile.first + token - lane) * call.units + unit * kGroup + lane;
  }

  template <class Activation>
  void branch(Matrix z, const float* weight, const float* bias, Activation activation) const {
    multiply(z, kOverwrite, {weight, call.d, 1}, xt, {call.da, lanes(), call.d});
    each_vector(call.da, tile.count, [=](Index i, Index j) {
      const Vec sum = load(z.at(i, j));
      store(z.at(i, j), activation(bias ? sum + bias[i] : sum));
    });
  }
};

}  // namespace
}  // namespace sase
