// The forward stages: T, S, then A and M by an online softmax.
#pragma once

#include "ops/pool/stages/saved_hidden.h"
#include "ops/pool/stages/softmax.h"

namespace sase::pool {
namespace {

// A segment's A, as the product A h takes it.
struct Attention {
  OperandA a;
  Beta beta;  // of each hop's earlier M
  // Rounded to bfloat16, a hop's attention no longer sums to 1, and M is multiplied by these to
  // make up for that. Backward subtracts dM M from dM h, which would magnify the error by the ratio
  // of the tokens' mean to their spread.
  const float* renormalize;
};

// A = softmax(S)
inline Attention attend(const Call& call, const Work& work, const Tile& tile,
                        const Segment& segment) {
  const Range hops = work.range;
  const Scratch& scratch = *work.scratch;
  const Partial& out = segment.chunk->partial;
  const Index count = segment.end - segment.begin;
  const bool rounds = is_bfloat16(call.hop_arithmetic);
  // G's stage reads A later, and the factors of the segment that continues a chunk, if one does.
  float* const attention =
      out.gram ? tile.buffers.a + hops.begin * kRowStride + segment.begin : scratch.a;
  float* const rescale =
      out.gram && !segment.opens_chunk ? tile.buffers.rescale + hops.begin : scratch.rescale;

  float *max = out.max + hops.begin, *sum = out.sum + hops.begin;
  for (Index i = 0; segment.opens_chunk && i < size(hops); ++i) {
    max[i] = -__FLT_MAX__, sum[i] = 0.f;  // finite, as real scores may be -inf
  }
  for (Index i = 0; i < size(hops); i += kLanes) {
    const Index rows = min(kLanes, size(hops) - i);
    float* const e = attention + i * kRowStride;
    exponentiate(e, scratch.s + i * kRowStride + segment.begin, rows, count, max + i, sum + i,
                 rescale + i);
    if (rounds) {
      float* const a = scratch.a + i * kRowStride;
      const Vec sums = call.hop_arithmetic == kBFloat16Dot
                           ? normalize_to_16_bits<NativeBFloat16>(a, e, sum + i, rows, count)
                           : normalize_to_16_bits<BFloat16>(a, e, sum + i, rows, count);
      // The earlier tokens have a share of `rescale` in the updated M.
      const Vec earlier = read_lanes<Float32>(rescale + i, 1, rows);
      store(scratch.renormalize + i, 1.f / nonzero(earlier + sums));
    }
    if (!rounds || out.gram) normalize(e, sum + i, rows, count);
  }
  const Beta beta = segment.opens_chunk ? kOverwrite : Beta{rescale, 1};
  if (!rounds) return {{attention, kRowStride, 1}, beta, nullptr};
  const OperandA rounded = {scratch.a, 2 * kRowStride, 1, kBFloat16};  // two to each float
  return {rounded, beta, scratch.renormalize};
}

// M = A h
inline void pool_segment(const Call& call, const Work& work, const Segment& segment,
                         const Attention& attention, const TileViews& values) {
  const Chunk& chunk = *segment.chunk;
  const Index first = work.range.begin, dv = call.dv;
  const GemmSize extent = {size(work.range), dv, segment.end - segment.begin};
  float* const m = chunk.partial.m + first * dv;
  const bool writes_m = segment.closes_chunk && chunk.writes_m;
  const WriteTo write = {call.out.m + (chunk.sequence * call.r + first) * dv, dv, dv,
                         call.arithmetic};
  const auto pool = [&](const auto& epilogue) {
    gemm(row_major(m, dv), attention.beta, attention.a, values.rows_from(segment.begin), extent,
         for_hops(call, work), epilogue);
  };
  if (const float* factors = attention.renormalize) {
    writes_m ? pool(ScaleRows<WriteTo>{factors, write}) : pool(ScaleRows<NoEpilogue>{factors, {}});
  } else if (values.addresses) {  // bfloat16 tokens and a float32 A, which has few hops
    const auto token = [&](Index i) -> TypedPointer {
      return {const_cast<std::uint16_t*>(values.addresses[segment.begin + i]), kBFloat16};
    };
    few_rows_by_rows(m, dv, attention.beta, attention.a.floats(), token, extent);
    if (writes_m) convert(write.matrix, {m, kFloat32}, extent.m * dv);
  } else {
    writes_m ? pool(write) : pool(NoEpilogue{});
  }
}

inline void read(const Call& call, const Work& work) {
  for (const Tile& tile : tiles_of(work)) {
    const Scorer scorer(call, tile);
    scorer.read_keys(!scorer.uses_w1t(), !has_own_values(call));
    if (has_own_values(call)) scorer.v.read(call, tile, values_of(call), true, false);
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
      pool_segment(call, work, segment, attend(call, work, tile, segment), scorer.v);
    }
  }
}

}  // namespace
}  // namespace sase::pool
