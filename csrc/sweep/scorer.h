// From tokens to scores, for forward and backward alike. Tokens lie along the vector lanes, so the
// weights are the broadcast operand and are never packed or cached.
#pragma once

#include "simd/maths.h"
#include "sweep/dropout.h"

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
        v(c.in.values.data || c.input_drop ? panels(scratch.v, kTile) : x),
        u(panels(scratch.u, c.units)),
        t(c.gated || c.hidden_drop ? panels(scratch.t, c.da) : u),
        s(row_major(scratch.s)) {}

  void read_inputs() const {
    if (call.in.w1) {
      read_tokens(x, tile, call.in.h, call.dtype, call.d);
      Dropout(call, tile, kInputStream).apply(x, tile.count, call.d);
    }
    if (call.in.values.data) {
      read_tokens(v, tile, call.in.values, call.dtype, call.dv);
    } else if (call.input_drop) {
      read_tokens(v, tile, call.in.h, call.dtype, call.d);
    }
  }

  // tanh(w1 h^T + b1), and the gate's sigmoid below it.
  void project() const {
    if (call.in.w1) transpose(xt, x, tile.lanes, call.d);
    const Matrix z = projection(u, call.in.w1, call.in.h);
    if (call.relu) {
      activate(u, z, call.in.b1, [](auto& some) SASE_INLINED { relu(some); });
    } else {
      activate(u, z, call.in.b1, [](auto& some) SASE_INLINED { tanh(some); });
    }
    if (!call.gated) return;
    const Matrix gate = u.from_row(call.da);
    activate(gate, projection(gate, call.in.gate_weight, call.in.gate), call.in.gate_bias,
             [](auto& some) SASE_INLINED { sigmoid(some); });
  }

  // T = dropout(activation) dropout(gate).
  void combine() const {
    if (t.data == u.data) return;
    const Dropout first(call, tile, kActivationStream), second(call, tile, kGateStream);
    const bool gated = call.gated;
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
    multiply(s, kOverwrite, {call.in.w2 + hop * call.da, call.da, 1}, t, {hops, lanes(), call.da});
    for (Index i = 0; call.in.b2 && i < hops; ++i) {
      for (Index j = 0; j < tile.count; ++j) s.data[i * kRowStride + j] += call.in.b2[hop + i];
    }
    if (!call.in.shift) return;
    float shift[kTile] = {};
    for (Index j = 0; j < tile.count; ++j) shift[j] = call.in.shift[tile.row(j)];
    with_dtype(call.shift_dtype, [&](auto type) {
      each_vector(hops, tile.count, [&](Index i, Index j) {
        store(s.at(i, j), type.widen(type.narrow(load(s.at(i, j)) + load(shift + j))));
      });
    });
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
    return call.out.hidden + (tile.first + token - lane) * call.units + unit * kGroup + lane;
  }

  // Units by tokens: multiplied out into `room`, or on the split route read from `given`.
  Matrix projection(Matrix room, const float* weight, const Tokens& given) const {
    if (weight) {
      multiply(room, kOverwrite, {weight, call.d, 1}, xt, {call.da, lanes(), call.d});
      return room;
    }
    read_tokens(x, tile, given, call.dtype, call.da);
    transpose(xt, x, tile.lanes, call.da);
    return xt;
  }

  template <class Activation>
  void activate(Matrix to, Matrix z, const float* bias, Activation activation) const {
    const Index rows = call.da;
    for (Index j = 0; j < tile.count; j += kLanes) {
      float *target = to.at(0, j), *source = z.at(0, j);
      Index i = 0;
      for (; i + 4 <= rows; i += 4) activate_rows<4>(target, source, bias, i, activation);
      for (; i < rows; ++i) activate_rows<1>(target, source, bias, i, activation);
    }
  }

  template <int N, class Activation>
  static SASE_INLINE void activate_rows(float* target, const float* source, const float* bias,
                                        Index row, Activation activation) {
    Vec z[N];
    SASE_EACH(i) z[i] = load(source + (row + i) * kPanel);
    if (bias) SASE_EACH(i) z[i] += bias[row + i];
    activation(z);
    SASE_EACH(i) store(target + (row + i) * kPanel, z[i]);
  }
};

}  // namespace
}  // namespace sase
