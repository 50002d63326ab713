// From tokens to scores, for forward and backward alike. Tokens lie along the vector lanes, so the
// weights are the broadcast operand and need no packing ahead. With few units, forward may swap
// those roles in the projection: see repays_transposing_w1.
//
// Backward may recompute the scores, split differently among threads. They must match forward's
// bit for bit to go with its max and sum, so these products sum in order.
#pragma once

#include "ops/pool/stages/dropout.h"
#include "ops/pool/stages/quantized_operands.h"
#include "simd/maths.h"

namespace sase::pool {
namespace {

// Calls body(row, token) for each vector of some rows of a matrix of rows by tokens.
template <class Body>
SASE_INLINE void each_vector(Range rows, Index tokens, Body body) {
  for (Index j = 0; j < tokens; j += kLanes) {
    for (Index i = rows.begin; i < rows.end; ++i) body(i, j);
  }
}

inline GemmOptions for_hops(const Call& call, const Work& work) {
  return {call.hop_arithmetic, work.scratch->gemm};
}

// Row i of the stacked matrix [w1; gate_weight].
inline TypedPointer weights_of_unit(const Call& call, Index i) {
  return i < call.da ? call.in.w1 + i * call.d : call.in.gate_weight + (i - call.da) * call.d;
}

inline void transpose_w1(const Call& call) {
  const auto unit = [&](Index i) -> const void* { return weights_of_unit(call, i).data; };
  pack_b_columns(kFloat32Fma, panels(call.w1t, call.d), kFloat32, unit, call.d, call.units);
}

struct Scorer {
  const Call& call;
  const Tile& tile;
  const TileViews x;  // h as the scorer sees it, after input dropout
  const TileViews v;  // what is pooled
  const Matrix gt;    // the gate's projection, on the split route
  const Matrix u;     // the activation's rows, then the gate's. GELU's hold its input.
  const Matrix t;     // T, which may be u itself

  Scorer(const Call& c, const Tile& tokens)
      : call(c),
        tile(tokens),
        x(tile.buffers.x, tile.buffers.xt, tile.buffers.x_rows, c.d,
          needs_copy_of_keys(c) ? nullptr : rows_in_place(c, tile, c.in.h, c.d)),
        v(has_own_values(c) ? TileViews(tile.buffers.v, tile.buffers.vt, tile.buffers.v_rows, c.dv,
                                        rows_in_place(c, tile, values_of(c), c.dv))
                            : x),
        gt(panels(tile.buffers.gt, c.da)),
        u(panels(tile.buffers.u, c.units)),
        t(has_own_t(c) ? panels(tile.buffers.t, c.da) : u) {}

  // Whether the projection reads h in place, and so needs no keys.
  bool uses_w1t() const { return call.w1t && is_evenly_spaced(call, tile, call.in.h); }

  // What the projection takes if `projects`, and its gradient if `keeps_rows`. In a call that
  // uses int16, x.transposed may then be filled only in part, and serves nothing but the
  // projection.
  void read_keys(bool projects, bool keeps_rows) const {
    if (projects && call.in.gate.data) {
      read_rows(x.rows_to_write(), call, tile, call.in.gate, call.da);
      transpose(gt, x.rows, tile.lanes, call.da);
    }
    if (!projects && !keeps_rows) return;
    const Dropout dropout(call, tile, kInputDropout);
    if (channels_first(call.in.h) && !dropout.active()) {  // they are transposed already
      x.read(call, tile, call.in.h, keeps_rows, true);
      if (projects && uses_int16(call)) quantize_keys(call, tile, x.transposed);
      return;
    }
    x.read(call, tile, call.in.h, true, false);
    if (dropout.active()) dropout.apply(x.rows_to_write(), tile.count, {0, call.d});
    if (!projects) return;
    if (uses_int16(call)) {
      quantize_and_transpose_keys(call, tile, x);
    } else {
      x.transpose_tile(tile);
    }
  }

  // tanh(w1 h^T + b1), and the gate's sigmoid below it.
  void project(const Work& work, Prefetch* prefetch) const {
    if (uses_w1t()) multiply_by_w1t(prefetch);
    if (call.relu) {
      branch(0, work, call.in.w1, call.in.b1, x.transposed, prefetch,
             [](auto& z) SASE_INLINED { relu(z); });
    } else if (call.gelu) {  // `combine` applies it, as its derivative needs its input
      branch(0, work, call.in.w1, call.in.b1, x.transposed, prefetch, [](auto&) SASE_INLINED {});
    } else if (is_bfloat16(call.hop_arithmetic)) {  // the scores take T rounded anyway
      branch(0, work, call.in.w1, call.in.b1, x.transposed, prefetch,
             [](auto& z) SASE_INLINED { tanh_for_bfloat16(z); });
    } else {
      branch(0, work, call.in.w1, call.in.b1, x.transposed, prefetch,
             [](auto& z) SASE_INLINED { tanh(z); });
    }
    if (call.gated) {
      branch(call.da, work, call.in.gate_weight, call.in.gate_bias, gt, prefetch,
             [](auto& z) SASE_INLINED { sigmoid(z); });
    }
  }

  // T = dropout(activation) dropout(gate).
  void combine(Range units) const {
    if (t.data == u.data) return;
    const Dropout first(call, tile, kActivationDropout), second(call, tile, kGateDropout);
    const bool gated = call.gated, is_gelu = call.gelu;
    each_vector(units, tile.count, [&](Index i, Index j) {
      Vec value[] = {load(u.at(i, j))}, slope[1];
      if (is_gelu) gelu(value, slope);
      Vec product = value[0];
      if (first.active()) product *= first.over_tokens(i, j);
      if (gated) product *= load(u.at(call.da + i, j));
      if (gated && second.active()) product *= second.over_tokens(i, j);
      store(t.at(i, j), product);
    });
  }

  // S = w2 T + b2, into s [hops, tokens].
  void score(Matrix s, const Work& work) const {
    const Range hops = work.range, rows = {0, size(hops)};
    const GemmSize extent = {size(hops), lanes(), call.da};
    // One or two hops are faster with partial sums, and too few for threads to share.
    gemm(s, kOverwrite, row_major_a(call.in.w2, call.da).from(hops.begin, 0), t,
         call.r <= 2 ? extent : summed_in_order(extent), for_hops(call, work));
    if (const auto* b2 = static_cast<const float*>(call.in.b2.data)) {
      each_vector(rows, tile.count, [&](Index i, Index j) {
        store(s.at(i, j), load(s.at(i, j)) + b2[hops.begin + i]);
      });
    }
    if (!call.in.shift) return;
    float shift[kTile] = {};
    for (Index j = 0; j < tile.count; ++j) shift[j] = call.in.shift[row_of(call, tile, j)];
    with_dtype(call.shift_dtype, [&](auto type) {
      each_vector(rows, tile.count, [&](Index i, Index j) {
        store(s.at(i, j), type.widen(type.narrow(load(s.at(i, j)) + load(shift + j))));
      });
    });
  }

  Index lanes() const { return round_up(tile.count, kLanes); }

 private:
  // u = (h w1^T)^T for all units of both branches, by way of the buffer that would hold h^T. It
  // has the bits of w1 h^T, as the GEMM cuts the depth by k alone.
  void multiply_by_w1t(Prefetch* prefetch) const {
    const Matrix z = panels(tile.buffers.xt, kTile);
    const Index units = round_up(call.units, kLanes);
    gemm(z, kOverwrite, {token_in<Float32>(call.in.h, tile, 0), call.in.h.token_stride, 1},
         panels(call.w1t, call.d), summed_in_order({tile.count, units, call.d}),
         {kFloat32Fma, nullptr, prefetch});
    each_vector({tile.count, lanes()}, units, [&](Index i, Index j) { store(z.at(i, j), Vec{}); });
    transpose(u, z, tile.count, units);
  }

  // With no weight, as on the split route, the projection is `given`.
  template <class Activation>
  void branch(Index first_row, const Work& work, TypedPointer weight, TypedPointer biases,
              Matrix given, Prefetch* prefetch, Activation activation) const {
    const Range units = work.range;
    const Matrix to = u.from_row(first_row);
    const auto* bias = static_cast<const float*>(biases.data);
    if (weight && !uses_w1t()) {
      gemm(to.from_row(units.begin), kOverwrite, row_major_a(weight, call.d).from(units.begin, 0),
           x.columns(), summed_in_order({size(units), lanes(), call.d}),
           for_large_product(call, work, prefetch,
                             for_projection(call, tile, first_row + units.begin)));
    }
    for (Index j = 0; j < tile.count; j += kLanes) {
      float *target = to.at(0, j), *source = weight ? target : given.at(0, j);
      Index i = units.begin;
      for (; i + 4 <= units.end; i += 4) activate<4>(target, source, bias, i, activation);
      for (; i < units.end; ++i) activate<1>(target, source, bias, i, activation);
    }
  }

  template <int N, class Activation>
  static SASE_INLINE void activate(float* target, const float* source, const float* bias, Index row,
                                   Activation activation) {
    Vec z[N];
    SASE_EACH(i) z[i] = load(source + (row + i) * kNr);
    if (bias) SASE_EACH(i) z[i] += bias[row + i];
    activation(z);
    SASE_EACH(i) store(target + (row + i) * kNr, z[i]);
  }
};

}  // namespace
}  // namespace sase::pool
