// The forward sweep: T, S, then A, M and the Gram matrix by an online softmax.
#pragma once

#include "sweep/scorer.h"

namespace sase {
namespace {

// Adds `count` scores to one hop's running max and sum, and writes their attention under the new
// sum. Returns the share that the earlier tokens keep: the merge rule, for two parts.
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

inline void pool(const Call& call, const Task& task, const Segment& segment, const Scorer& scorer,
                 const Scratch& scratch) {
  const Partial& out = segment.piece->partial;
  const Index count = segment.count(), r = call.r;
  float* kept = scratch.kept;

  // A = softmax(S)
  for (Index i = 0; i < task.hops; ++i) {
    float &max = out.max[task.hop + i], &sum = out.sum[task.hop + i];
    if (segment.opens_piece) max = -__FLT_MAX__, sum = 0.f;  // finite, as real scores may be -inf
    const Index row = i * kRowStride;
    kept[i] = softmax_step(scratch.a + row, scratch.s + row + segment.begin, count, max, sum);
  }
  const Scalars a = {scratch.a, kRowStride, 1};
  const Keep keep = segment.opens_piece ? kOverwrite : Keep{kept, 1};

  // M = A h
  multiply(row_major(out.m + task.hop * call.dv, call.dv), keep, a,
           scorer.v.from_row(segment.begin), {task.hops, call.dv, count});

  // G = A A^T, whose earlier value is scaled on both sides
  if (!out.gram) return;
  for (Index i = 0; keep.weight && i < r; ++i) {
    for (Index j = 0; j < r; ++j) out.gram[i * r + j] *= kept[j];
  }
  const Matrix at = panels(scratch.turned, kTile);
  transpose(at, row_major(scratch.a), r, count);
  multiply(row_major(out.gram, r), keep, a, at, {r, r, count});
}

inline void forward(const Call& call, const Task& task, const Scratch& scratch) {
  Tile tile(call, task);
  const Scorer scorer(call, tile, scratch);
  while (tile.advance()) {
    // T = tanh(w1 h^T + b1)
    scorer.read_inputs();
    scorer.project();
    if (call.out.hidden && task.hop == 0) scorer.save_hidden();
    scorer.combine();

    // S = w2 T + b2
    scorer.score(task.hop, task.hops);
    for (Index i = 0; call.out.scores && i < task.hops; ++i) {
      for (Index j = 0; j < tile.count; ++j) {
        call.out.scores[tile.score(task.hop + i, j)] = scratch.s[i * kRowStride + j];
      }
    }

    for (const Segment& segment : tile) pool(call, task, segment, scorer, scratch);
  }
}

}  // namespace
}  // namespace sase
