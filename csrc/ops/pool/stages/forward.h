// The forward stages: T, S, then A and M by an online softmax.
#pragma once

#include "ops/pool/stages/saved_hidden.h"

namespace sase::pool {
namespace {

// Adds `count` scores to one hop's running max and sum, and writes their attention under the new
// sum. Returns the factor of the earlier tokens' attention.
SASE_INLINE float softmax_step(float* a, const float* s, Index count, float& max, float& sum) {
  Vec peaks = splat(max);
  for (Index j = 0; j < count; j += kLanes) {
    peaks = at_least(peaks, first_lanes(load(s + j), count - j, -kInfinity));
  }
  const float peak = max_lanes(peaks);

  Vec sums = {};
  for (Index j = 0; j < count; j += kLanes) {
    const Vec e = first_lanes(exp(load(s + j) - peak), count - j, 0.f);
    store(a + j, e);
    sums += e;
  }
  const float earlier = sum * exp(splat(max - peak))[0];
  max = peak;
  sum = earlier + sum_lanes(sums);
  const float divisor = nonzero(sum);
  for (Index j = 0; j < count; j += kLanes) store(a + j, load(a + j) / divisor);
  return earlier / divisor;
}

// The same for kLanes hops, whose reductions then share their shuffles.
SASE_INLINE Vec softmax_steps(float* a, const float* s, Index count, float* max, float* sum) {
  const Vec old_max = load(max);
  Vec each[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    each[i] = splat(max[i]);
    for (Index j = 0; j < count; j += kLanes) {
      each[i] = at_least(each[i], first_lanes(load(s + i * kRowStride + j), count - j, -kInfinity));
    }
  }
  const Vec peaks = reduce_each(each, Larger{});
  store(max, peaks);

  for (int i = 0; i < kLanes; ++i) {
    Vec sums = {};
    for (Index j = 0, at = i * kRowStride; j < count; j += kLanes, at += kLanes) {
      const Vec e = first_lanes(exp(load(s + at) - max[i]), count - j, 0.f);
      store(a + at, e);
      sums += e;
    }
    each[i] = sums;
  }
  const Vec earlier = unfused(load(sum) * exp(old_max - peaks));
  const Vec sums = earlier + reduce_each(each, Plus{});
  store(sum, sums);
  for (int i = 0; i < kLanes; ++i) {
    const float divisor = nonzero(sum[i]);
    float* row = a + i * kRowStride;
    for (Index j = 0; j < count; j += kLanes) store(row + j, load(row + j) / divisor);
  }
  return earlier / (sums == 0.f ? splat(1.f) : sums);
}

inline void pool_segment(const Call& call, const Work& work, const Tile& tile,
                         const Segment& segment, const TileViews& values) {
  const Range hops = work.range;
  const Scratch& scratch = *work.scratch;
  const Partial& out = segment.chunk->partial;
  const Index count = segment.end - segment.begin, r = call.r;
  // G's stage reads A later, and the factors of the segment that continues a chunk, if one does.
  float* const attention =
      out.gram ? tile.buffers.a + hops.begin * kRowStride + segment.begin : scratch.a;
  float* const rescale =
      out.gram && !segment.opens_chunk ? tile.buffers.rescale + hops.begin : scratch.rescale;

  // A = softmax(S)
  float *max = out.max + hops.begin, *sum = out.sum + hops.begin;
  for (Index i = 0; segment.opens_chunk && i < size(hops); ++i) {
    max[i] = -__FLT_MAX__, sum[i] = 0.f;  // finite, as real scores may be -inf
  }
  for (Index i = 0; i < size(hops);) {
    float *to = attention + i * kRowStride, *from = scratch.s + i * kRowStride + segment.begin;
    if (i + kLanes <= size(hops)) {
      store(rescale + i, softmax_steps(to, from, count, max + i, sum + i));
      i += kLanes;
    } else {
      rescale[i] = softmax_step(to, from, count, max[i], sum[i]);
      ++i;
    }
  }
  const OperandA a = {attention, kRowStride, 1};
  const Beta beta = segment.opens_chunk ? kOverwrite : Beta{rescale, 1};

  // M = A h
  float* const m = out.m + hops.begin * call.dv;
  const GemmSize extent = {size(hops), call.dv, count};
  const bool writes_m = segment.closes_chunk && segment.chunk->writes_m;
  const TypedPointer result = call.out.m + (segment.chunk->sequence * r + hops.begin) * call.dv;
  const auto pool = [&](const auto& epilogue) {
    gemm(row_major(m, call.dv), beta, a, values.rows_from(segment.begin), extent,
         for_hops(call, work), epilogue);
  };
  if (values.addresses && !is_bfloat16(call.hop_arithmetic)) {  // too few hops to repay packing
    const auto token = [&](Index i) -> TypedPointer {
      return {const_cast<std::uint16_t*>(values.addresses[segment.begin + i]), kBFloat16};
    };
    few_rows_by_rows(m, call.dv, beta, a.floats(), token, extent);
    if (writes_m) convert(result, {m, kFloat32}, size(hops) * call.dv);
  } else if (writes_m) {
    pool(WriteTo{result, call.dv, call.dv, call.arithmetic});
  } else {
    pool(NoEpilogue{});
  }
}

inline void read(const Call& call, const Work& work) {
  for (const Tile& tile : tiles_of(work)) {
    const Scorer scorer(call, tile);
    scorer.read_keys(!scorer.uses_w1t(), !has_own_values(call));
    if (has_own_values(call)) scorer.v.read(tile, values_of(call), call.dtype, true, false);
  }
}

// T = tanh(w1 h^T + b1)
inline void project(const Call& call, const Work& work) {
  NextTile next(call, work.next, false);
  for (const Tile& tile : tiles_of(work)) {
    const Scorer scorer(call, tile);
    scorer.project(work, &next);
    if (call.out.hidden) save_hidden(call, tile, scorer.u, work.range);
    scorer.combine(work.range);
  }
}

inline void score_and_pool(const Call& call, const Work& work) {
  const Matrix s = tile_rows(work.scratch->s);
  for (const Tile& tile : tiles_of(work)) {
    // S = w2 T + b2
    const Scorer scorer(call, tile);
    scorer.score(s, work);
    if (saves_scores(call)) save_scores(call, tile, s, work.range);
    if (call.out.scores) write_hops(call.out.scores, call, tile, work.range, s);

    for (const Segment& segment : segments_of(tile)) {
      pool_segment(call, work, tile, segment, scorer.v);
    }
  }
}

}  // namespace
}  // namespace sase::pool
