// The backward stages up to dZ and the weights' gradients. Forward's max and sum make tiles
// independent, if delta is summed ahead or each tile holds whole sequences.
#pragma once

#include "ops/pool/stages/saved_hidden.h"
#include "ops/pool/stages/token_gradient.h"

namespace sase::pool {
namespace {

// A task's first tile starts its weight gradients afresh.
inline Beta beta_for(const Tile& tile) { return tile.opens_task ? kOverwrite : kAccumulate; }

// For at most a tile's tokens, which are too few to need sum_over's float64.
SASE_INLINE float row_sum(const float* row, Index count) {
  Vec sum = {};
  for (Index j = 0; j < count; j += kLanes) sum += first_lanes(load(row + j), count - j, 0.f);
  return sum_lanes(sum);
}

// Adds each of some rows of `matrix` [rows, tokens] up, into that row's element of `sums`.
inline void sum_rows(float* sums, const Tile& tile, const float* matrix, Range rows) {
  for (Index i = rows.begin; sums && i < rows.end; ++i) {
    sums[i] = row_sum(matrix + i * kRowStride, tile.count) + (tile.opens_task ? 0.f : sums[i]);
  }
}

inline void read_for_backward(const Call& call, const Work& work) {
  const bool keeps_rows = call.grad.w1 || call.grad.gate_weight;
  const bool projects = !call.out.hidden && needs_hidden(call);
  for (const Tile& tile : tiles_of(work)) {
    const Scorer scorer(call, tile);
    if (has_own_values(call) || !transposes_values(call)) {
      scorer.read_keys(projects, keeps_rows);
      if (transposes_values(call)) scorer.v.read(call, tile, values_of(call), false, true);
    } else {  // the projection and dM h^T both take h transposed
      scorer.x.read(call, tile, call.in.h, keeps_rows, true);
      if (projects && uses_int16(call)) quantize_keys(call, tile, scorer.x.transposed);
    }
  }
}

// T = tanh(w1 h^T + b1), again or as forward saved it
inline void hidden_layer(const Call& call, const Work& work) {
  const Range units = work.range;
  for (const Tile& tile : tiles_of(work)) {
    const Scorer scorer(call, tile);
    call.out.hidden ? restore_hidden(call, tile, scorer.u, units) : scorer.project(work, nullptr);
    scorer.combine(units);
    if (call.grad.w2) transpose_rows(panels(tile.buffers.tt, kTile), scorer.t, units, tile.count);
  }
}

// A = exp(S - max) / sum. A segment's last vector spills into the next, which overwrites it.
inline void attention(const Call& call, const Work& work) {
  const Range hops = work.range;
  for (const Tile& tile : tiles_of(work)) {
    const Matrix scores = tile_rows(tile.buffers.s).from_row(hops.begin);
    if (saves_scores(call)) {
      restore_scores(call, tile, scores, hops);
    } else if (call.out.scores) {
      read_hops(scores, call, tile, call.out.scores, hops);
    } else {
      Scorer(call, tile).score(scores, work);
    }
    for (Index i = hops.begin; i < hops.end; ++i) {
      float *s = tile.buffers.s + i * kRowStride, *a = tile.buffers.a + i * kRowStride;
      for (const Segment& segment : segments_of(tile)) {
        const Index hop = segment.chunk->sequence * call.r + i;
        for (Index j = segment.begin; j < segment.end; j += kLanes) {
          store(a + j, exp(load(s + j) - call.out.max[hop]) / nonzero(call.out.sum[hop]));
        }
      }
    }
  }
}

// From A dA to A (dA - delta), for whole sequences. A sequence's last vector overlaps the next
// one's first, and loading it straight after that store would stall, so rows go in groups.
inline void subtract_delta(const Tile& tile, Range hops) {
  for (const Segment& segment : segments_of(tile)) {
    SASE_CHECK(segment.opens_chunk && segment.closes_chunk);
  }
  for (Index first = hops.begin; first < hops.end; first += kGroup) {
    for (const Segment& segment : segments_of(tile)) {
      const Index count = segment.end - segment.begin;
      for (Index i = first; i < min(first + kGroup, hops.end); ++i) {
        float* const ds = tile.buffers.s + i * kRowStride + segment.begin;
        const float* const a = tile.buffers.a + i * kRowStride + segment.begin;
        const float delta = row_sum(ds, count);
        for (Index j = 0; j < count; j += kLanes) {
          store(ds + j, load(ds + j) - first_lanes(load(a + j) * delta, count - j, 0.f));
        }
      }
    }
  }
}

// Adds to dS the gradients of A and of S, and -A delta if that was not summed ahead. `scratch` has
// a row for each of the hops.
inline void complete_ds(const Call& call, const Tile& tile, Range hops, Matrix scratch) {
  const Matrix ds = tile_rows(tile.buffers.s).from_row(hops.begin);
  const Matrix a = tile_rows(tile.buffers.a).from_row(hops.begin);
  const Range rows = {0, size(hops)};
  if (call.grad_out.dattention) {
    read_hops(scratch, call, tile, call.grad_out.dattention, hops);
    each_vector(rows, tile.count, [&](Index i, Index j) {
      const Vec weight = load(a.at(i, j));  // as in delta, nothing arrives where it is 0
      store(ds.at(i, j),
            load(ds.at(i, j)) + (weight == 0.f ? Vec{} : weight * load(scratch.at(i, j))));
    });
  }
  if (call.sums_delta_in_tiles) subtract_delta(tile, hops);
  if (call.grad_out.dscores) {
    read_hops(scratch, call, tile, call.grad_out.dscores, hops);
    each_vector(rows, tile.count, [&](Index i, Index j) {
      store(ds.at(i, j), load(ds.at(i, j)) + load(scratch.at(i, j)));
    });
  }
}

// dM h^T for each run of a segment's tokens that has no padding in it.
inline void dot_with_values(Matrix to, const Call& call, const Tile& tile, const Segment& segment,
                            StridedView dm, Index hops) {
  const Tokens& values = values_of(call);
  for (Index first = segment.begin, end; first < segment.end; first = end) {
    end = first + 1;
    while (end < segment.end && tile.position[end] == tile.position[end - 1] + 1) ++end;
    const TypedPointer tokens = {const_cast<float*>(token_in<Float32>(values, tile, first)),
                                 kFloat32};
    few_rows_by_columns(to.at(0, first), to.row_stride, dm, tokens, values.token_stride,
                        {hops, end - first, call.dv});
  }
}

// dM h^T + Q A for a segment's tokens, into `to`, which has a row for each of the hops.
inline void gradient_from_sums(Matrix to, const Call& call, const Tile& tile,
                               const Segment& segment, const Work& work) {
  const Range hops = work.range;
  const Index r = call.r, dv = call.dv, hop = segment.chunk->sequence * r + hops.begin;
  const Index left = segment.begin / kLanes * kLanes, right = round_up(segment.end, kLanes);
  const OperandA dm = row_major_a(call.grad_out.dm + hop * dv, dv);
  if (call.dm_to_values_only) {
    each_vector({0, size(hops)}, right - left,
                [&](Index i, Index j) { store(to.at(i, left + j), Vec{}); });
  } else if (takes_dot_products(call)) {
    dot_with_values(to, call, tile, segment, dm.floats(), size(hops));
  } else {
    gemm(to, kOverwrite, dm, Scorer(call, tile).v.columns(), {size(hops), right, dv, left},
         {value_arithmetic(call), work.scratch->gemm});
  }
  // Flat attention makes the terms alike, so their rounding errors add up, and delta then cancels
  // all but those. Short sums keep them small. bfloat16's own rounding would hide the gain.
  const Index terms = is_bfloat16(call.hop_arithmetic) ? r : 128;
  for (Index k = 0; call.q && k < r; k += terms) {
    gemm(to, kAccumulate, row_major_a(call.q + hop * r, r).from(0, k),
         tile_rows(tile.buffers.a).from_row(k), {size(hops), right, min(terms, r - k), left},
         for_hops(call, work));
  }
}

// dA = dM h^T + Q A, for a caller who holds A.
inline void attention_gradient(const Call& call, const Work& work) {
  const Range hops = work.range;
  const Matrix part = tile_rows(work.scratch->dattention);
  for (const Tile& tile : tiles_of(work)) {
    const Matrix whole = tile_rows(tile.buffers.s).from_row(hops.begin);
    for (const Segment& segment : segments_of(tile)) {
      gradient_from_sums(part, call, tile, segment, work);
      for (Index i = 0; i < size(hops); ++i) {
        for (Index j = segment.begin; j < segment.end; j += kLanes) {
          store(whole.data + i * kRowStride + j, load(part.data + i * kRowStride + j));
        }
      }
    }
    write_hops(call.grad.attention, call, tile, hops, whole);
  }
}

inline void score_gradient(const Call& call, const Work& work) {
  const Range hops = work.range;
  const Index rows = size(hops);
  const Matrix dattention = tile_rows(work.scratch->dattention);
  for (const Tile& tile : tiles_of(work)) {
    float* const ds = tile.buffers.s + hops.begin * kRowStride;
    const float* const a = tile.buffers.a + hops.begin * kRowStride;

    // dS = A (dM h^T + Q A + dA - delta) + what arrives on S. It takes the place of S.
    for (const Segment& segment : segments_of(tile)) {
      const Index hop = segment.chunk->sequence * call.r + hops.begin;
      gradient_from_sums(dattention, call, tile, segment, work);
      for (Index i = 0; i < rows; ++i) {
        const Index row = i * kRowStride;
        const float delta = call.delta ? call.delta[hop + i] : 0.f;
        for (Index j = row + segment.begin; j < row + segment.end; j += kLanes) {
          store(ds + j, load(a + j) * (load(dattention.data + j) - delta));
        }
      }
    }
    complete_ds(call, tile, hops, dattention);
    if (call.grad.scores) write_hops(call.grad.scores, call, tile, hops, tile_rows(ds));

    // dw2 = dS T^T
    sum_rows(work.sums->b2, tile, tile.buffers.s, hops);
    if (!work.sums->w2) continue;
    gemm(row_major(work.sums->w2 + hops.begin * call.da, call.da), beta_for(tile),
         {ds, kRowStride, 1}, panels(tile.buffers.tt, kTile), {rows, call.da, tile.count},
         for_hops(call, work));
  }
}

// dT, in dz, taken back through dropout, gate and activation to dZ.
inline void through_activations(const Call& call, const Tile& tile, Matrix u, Range units) {
  const Dropout first(call, tile, kActivationDropout), second(call, tile, kGateDropout);
  const bool gated = call.gated, relu = call.relu, is_gelu = call.gelu, dropped = first.active();
  const Index da = call.da;
  float* const dz = tile.buffers.dz;
  each_vector(units, tile.count, [&](Index i, Index j) {
    Vec activation[] = {load(u.at(i, j))}, slope[] = {1.f - activation[0] * activation[0]};
    if (is_gelu) gelu(activation, slope);
    const Vec value = activation[0];
    Vec dt = load(dz + i * kRowStride + j);
    if (dropped) dt *= first.over_tokens(i, j);
    if (gated) {
      const Vec gate = load(u.at(da + i, j));
      dt *= dropped ? gate * second.over_tokens(i, j) : gate;
      store(dz + (da + i) * kRowStride + j, dt * value * (1.f - gate));
    }
    dt = relu ? (value <= 0.f ? Vec{} : dt) : dt * slope[0];
    store(dz + i * kRowStride + j, dt);
  });
}

inline void quantize_gradient(const Call& call, const Work& work) {
  for (const Tile& tile : tiles_of(work)) {
    quantize_for_gradients(call, tile, Scorer(call, tile).x.rows);
  }
}

// dw1 = dZ h
inline void weight_gradient(const Call& call, const Work& work) {
  const Range units = work.range;
  NextTile next(call, work.next, true);
  for (const Tile& tile : tiles_of(work)) {
    const auto layer = [&](float* weight, Index first_row) {
      if (!weight) return;
      const Index row = first_row + units.begin;
      gemm(row_major(weight + units.begin * call.d, call.d), beta_for(tile),
           {tile.buffers.dz + row * kRowStride, kRowStride, 1}, Scorer(call, tile).x.rows_from(0),
           {size(units), call.d, tile.count},
           for_large_product(call, work, &next, for_weight_gradient(call, tile, row)));
    };
    layer(work.sums->w1, 0);
    layer(work.sums->gate_weight, call.da);
  }
}

inline void hidden_gradient(const Call& call, const Work& work) {
  const Range units = work.range;
  for (const Tile& tile : tiles_of(work)) {
    const Scorer scorer(call, tile);

    // dT = w2^T dS
    gemm(tile_rows(tile.buffers.dz).from_row(units.begin), kOverwrite,
         row_major_a(work.weights->w2, call.r).from(units.begin, 0), tile_rows(tile.buffers.s),
         {size(units), scorer.lanes(), call.r}, for_hops(call, work));
    through_activations(call, tile, scorer.u, units);

    sum_rows(work.sums->b1, tile, tile.buffers.dz, units);
    sum_rows(work.sums->gate_bias, tile, tile.buffers.dz + call.da * kRowStride, units);
  }
  if (!uses_int16(call))
    weight_gradient(call, work);  // only quantising has to wait for all the units
}

inline void pack_weights(const Call& call, const BackwardWeights& to, ThreadShare share) {
  // The same columns as this thread's share of a short call's token gradient.
  const Range columns = range_of(share, call.d, kNrMultiple);
  if (shares_packed_w1(call) && size(columns) > 0) {
    const Matrix w1 = panels(to.w1, call.units);
    pack_w1(call, w1.from_panel(columns.begin), columns);
    if (uses_int16(call)) quantize_weight_columns(call, w1, columns);
  }
  const Range units = range_of(share, call.da, kGroup);
  with_dtype(to.w2.dtype, [&](auto type) {
    using Type = decltype(type);
    const auto* w2 = static_cast<const typename Type::Element*>(call.in.w2.data);
    auto* transposed = static_cast<typename Type::Element*>(to.w2.data);
    transpose_exactly<Type>(transposed + units.begin * call.r, call.r, w2 + units.begin, call.da,
                            call.r, size(units));
  });
}

}  // namespace
}  // namespace sase::pool
