// The backward sweep. Forward's max and sum and delta make tiles independent.
#pragma once

#include "sweep/scorer.h"

namespace sase {
namespace {

// sums[i] = keep sums[i] + the sum of row i's first `count` columns.
inline void sum_rows(float* sums, Keep keep, const float* matrix, Index rows, Index count) {
  for (Index i = 0; sums && i < rows; ++i) {
    Vec sum = {};
    for (Index j = 0; j < count; j += kLanes) {
      sum += first_lanes(load(matrix + i * kRowStride + j), count - j, 0.f);
    }
    sums[i] = sum_lanes(sum) + (keep.weight ? sums[i] : 0.f);
  }
}

class Backward {
 public:
  Backward(const Call& c, const Tile& tokens, const Scratch& buffers, const TurnedWeights& weights,
           const Gradients& grads)
      : call(c),
        tile(tokens),
        scratch(buffers),
        turned(weights),
        dw(grads),
        scorer(c, tokens, buffers),
        dx(panels(buffers.dx, kTile)) {}

  // `keep` says whether the weight gradients already hold earlier tiles.
  void run(Keep keep) const {
    const bool wants_dz =
        call.grad.h || call.grad.gate || dw.w1 || dw.b1 || dw.gate_weight || dw.gate_bias;
    scorer.read_inputs();
    call.out.hidden ? scorer.restore_hidden() : scorer.project();
    scorer.combine();
    attention();

    if (wants_dz || dw.w2 || dw.b2) score_gradient();
    second_layer_gradients(keep);
    if (wants_dz) hidden_gradient();
    first_layer_gradients(keep, dw.w1, dw.b1, scratch.dz);
    if (call.gated)
      first_layer_gradients(keep, dw.gate_weight, dw.gate_bias, scratch.dz + call.da * kRowStride);
    input_gradients();
  }

 private:
  // A = exp(S - max) / sum. A segment's last vector spills into the next, which overwrites it.
  void attention() const {
    if (!call.out.scores) scorer.score(0, call.r);
    for (Index i = 0; i < call.r; ++i) {
      float *s = scratch.s + i * kRowStride, *a = scratch.a + i * kRowStride;
      for (Index j = 0; call.out.scores && j < tile.count; ++j) {
        s[j] = call.out.scores[tile.score(i, j)];
      }
      for (const Segment& segment : tile) {
        const Index hop = segment.piece->sequence * call.r + i;
        for (Index j = segment.begin; j < segment.end; j += kLanes) {
          store(a + j, exp(load(s + j) - call.out.max[hop]) / nonzero(call.out.sum[hop]));
        }
      }
    }
  }

  // dS = A (dM h^T + Q A + dA - delta) + what arrives on S. It takes the place of S.
  void score_gradient() const {
    const Index r = call.r, dv = call.dv;
    const Matrix vt = panels(scratch.vt, dv), dattention = row_major(scratch.dattention);
    transpose(vt, scorer.v, tile.lanes, dv);
    for (const Segment& segment : tile) {
      const Index hop = segment.piece->sequence * r;
      const Index left = segment.begin / kLanes * kLanes, right = round_up(segment.end, kLanes);
      multiply(dattention, kOverwrite, {call.arriving.dm + hop * dv, dv, 1}, vt,
               {r, right, dv, left});
      if (call.q) {
        multiply(dattention, kAdd, {call.q + hop * r, r, 1}, row_major(scratch.a),
                 {r, right, r, left});
      }
      for (Index i = 0; i < r; ++i) {
        const Index row = i * kRowStride;
        for (Index j = row + segment.begin; j < row + segment.end; j += kLanes) {
          const Vec centred = load(scratch.dattention + j) - call.delta[hop + i];
          store(scratch.s + j, load(scratch.a + j) * centred);
        }
      }
    }
    for (Index i = 0; call.arriving.dattention && i < r; ++i) {
      for (Index j = 0; j < tile.count; ++j) {
        const float a =
            scratch.a[i * kRowStride + j];  // as in delta, nothing arrives where it is 0
        if (a != 0.f)
          scratch.s[i * kRowStride + j] += a * call.arriving.dattention[tile.score(i, j)];
      }
    }
    for (Index i = 0; call.arriving.dscores && i < r; ++i) {
      for (Index j = 0; j < tile.count; ++j) {
        scratch.s[i * kRowStride + j] += call.arriving.dscores[tile.score(i, j)];
      }
    }
  }

  // dw2 = dS T^T
  void second_layer_gradients(Keep keep) const {
    sum_rows(dw.b2, keep, scratch.s, call.r, tile.count);
    if (!dw.w2) return;
    const Matrix tt = panels(scratch.turned, kTile);
    transpose(tt, scorer.t, call.da, tile.count);
    multiply(row_major(dw.w2, call.da), keep, {scratch.s, kRowStride, 1}, tt,
             {call.r, call.da, tile.count});
  }

  // dT = w2^T dS, taken back through dropout, gate and activation to dZ.
  void hidden_gradient() const {
    const Index da = call.da, count = tile.count;
    multiply(row_major(scratch.dz), kOverwrite, {turned.w2, call.r, 1}, scorer.s,
             {da, scorer.lanes(), call.r});
    const Dropout first(call, tile, kActivationStream), second(call, tile, kGateStream);
    const Matrix u = scorer.u;
    const bool gated = call.gated, relu = call.relu, dropped = first.active();
    float* const dz = scratch.dz;
    each_vector(da, count, [&](Index i, Index j) {
      const Vec value = load(u.at(i, j));
      Vec dt = load(dz + i * kRowStride + j);
      if (dropped) dt *= first.over_tokens(i, j);
      if (gated) {
        const Vec gate = load(u.at(da + i, j));
        dt *= dropped ? gate * second.over_tokens(i, j) : gate;
        store(dz + (da + i) * kRowStride + j, dt * value * (1.f - gate));
      }
      dt = relu ? (value <= 0.f ? Vec{} : dt) : dt * (1.f - value * value);
      store(dz + i * kRowStride + j, dt);
    });
  }

  // dw1 = dZ h
  void first_layer_gradients(Keep keep, float* weight, float* bias, const float* dz) const {
    sum_rows(bias, keep, dz, call.da, tile.count);
    if (!weight) return;
    multiply(row_major(weight, call.d), keep, {dz, kRowStride, 1}, scorer.x,
             {call.da, call.d, tile.count});
  }

  // dh = dZ^T w1 + A^T dM, where the second term goes to the values if they are separate.
  void input_gradients() const {
    if (!call.in.w1) {
      projection_gradient(call.grad.h, scratch.dz);
      projection_gradient(call.grad.gate, scratch.dz + call.da * kRowStride);
    } else if (call.grad.h) {
      multiply(dx, kOverwrite, {scratch.dz, 1, kRowStride}, panels(turned.w1, call.units),
               {tile.count, call.d, call.units});
      Dropout(call, tile, kInputStream).apply(dx, tile.count, call.d);
      if (!call.in.values.data) pooled_gradient(kAdd);
      write_tokens(call.grad.h, call.dtype, call.d, tile, dx);
    }
    if (call.grad.values) {
      pooled_gradient(kOverwrite);
      write_tokens(call.grad.values, call.dtype, call.dv, tile, dx);
    }
  }

  // On the split route dZ itself goes back, and PyTorch takes it from there.
  void projection_gradient(void* gradient, float* dz) const {
    if (!gradient) return;
    transpose(dx, row_major(dz), call.da, tile.count);
    write_tokens(gradient, call.dtype, call.da, tile, dx);
  }

  void pooled_gradient(Keep keep) const {
    const Matrix dm = panels(scratch.dm, kHopBlock);
    for (const Segment& segment : tile) {
      const float* rows = call.arriving.dm + segment.piece->sequence * call.r * call.dv;
      for (Index hop = 0; hop < call.r; hop += kHopBlock) {
        const Index hops = least(kHopBlock, call.r - hop);
        for (Index i = 0; i < hops; ++i) {
          pack_row<Float32>(dm.from_row(i), rows + (hop + i) * call.dv, call.dv);
        }
        multiply(dx.from_row(segment.begin), hop ? kAdd : keep,
                 {scratch.a + hop * kRowStride + segment.begin, 1, kRowStride}, dm,
                 {segment.count(), round_up(call.dv, kLanes), hops});
      }
    }
  }

  const Call& call;
  const Tile& tile;
  const Scratch& scratch;
  const TurnedWeights& turned;
  const Gradients& dw;
  const Scorer scorer;
  const Matrix dx;
};

inline void turn_weights(const Call& call, const TurnedWeights& turned, Index part, Index parts) {
  const auto share = [=](Index rows, Index p) { return rows * p / parts; };
  if (call.grad.h && call.in.w1) {
    const Matrix w1 = panels(turned.w1, call.units);
    for (Index i = share(call.units, part); i < share(call.units, part + 1); ++i) {
      const float* row =
          i < call.da ? call.in.w1 + i * call.d : call.in.gate_weight + (i - call.da) * call.d;
      pack_row<Float32>(w1.from_row(i), row, call.d);
    }
  }
  for (Index hop = 0; hop < call.r; hop += kGroup) {
    for (Index i = share(call.da, part); i < share(call.da, part + 1); ++i) {
      for (Index j = hop; j < least(hop + kGroup, call.r); ++j) {
        turned.w2[i * call.r + j] = call.in.w2[j * call.da + i];
      }
    }
  }
}

inline void backward(const Call& call, const Task& task, const Scratch& scratch,
                     const TurnedWeights& turned, const Gradients& dw) {
  Tile tile(call, task);
  const Backward sweep(call, tile, scratch, turned, dw);
  while (tile.advance()) sweep.run(tile.first == task.first ? kOverwrite : kAdd);
}

}  // namespace
}  // namespace sase
