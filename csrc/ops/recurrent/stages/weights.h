// The products with the weights, which are packed on every call or read in place.
//
// Forward multiplies by Wᵀ, with the gates of each group of units side by side, so that a thread's
// units are one range of columns. Backward multiplies by W, whose rows keep torch's order.
#pragma once

#include "ops/recurrent/stages/layout.h"

namespace sase::recurrent {
namespace {

// The rows of W that are forward's columns from this one on, to the end of a gate in its group.
// Columns past the last repeat it.
SASE_INLINE Range rows_of_column(const Call& call, Index column) {
  const Index j = min(column, gates(call) * call.units - 1);
  const Index first = (call.lstm ? j / (4 * kGroup) : j / (3 * kGroup)) * kGroup;
  const Index within = j - first * gates(call), width = group_width(call, first);
  const Index gate = width == kGroup ? within / kGroup : within / width;
  const Index top = gate * call.units + first;
  return {top + within - gate * width, top + width};
}

// Calls body(column, rows of W) on each such run among some columns.
template <class Body>
SASE_INLINE void each_run(const Call& call, Range columns, Body body) {
  const Index end = min(columns.end, gates(call) * call.units);
  for (Index j = columns.begin; j < end;) {
    Range rows = rows_of_column(call, j);
    rows.end = min(rows.end, rows.begin + end - j);
    body(j, rows);
    j += size(rows);
  }
}

inline void pack_bias(const Call& call, float* to, TypedPointer bias) {
  std::memset(to, 0, gate_stride(call) * sizeof *to);
  if (!bias) return;
  each_run(call, {0, gate_stride(call)}, [&](Index column, Range rows) SASE_INLINED {
    convert({to + column, kFloat32}, bias + rows.begin, size(rows));
  });
}

inline void pack_for_forward(const Call& call, Index direction, ThreadShare share) {
  const Direction& d = call.direction[direction];
  if (share.part == 0) {
    pack_bias(call, d.b_ih, direction ? call.in.b_ih_reverse : call.in.b_ih);
    pack_bias(call, d.b_hh, direction ? call.in.b_hh_reverse : call.in.b_hh);
  }
  const auto pack = [&](const Weight& w) {
    const PackedB& b = w.packed;
    const Range columns = range_of(share, b.n, kNrMultiple);
    if (!b.words || !size(columns)) return;
    const auto column = [&](Index j) SASE_INLINED {
      return (w.data + rows_of_column(call, columns.begin + j).begin * b.k).data;
    };
    pack_b_columns(b.arithmetic, words_of(b).from_panel(columns.begin), w.data.dtype, column, b.k,
                   size(columns));
  };
  pack(d.w_ih), pack(d.w_hh);
}

inline void pack_for_backward(const Call& call, Index direction, ThreadShare share) {
  const auto pack = [&](const Weight& w) {
    const PackedB& b = w.packed;
    const Range columns = range_of(share, b.n, kNrMultiple);
    if (!b.words || !size(columns)) return;
    const auto row = [&](Index k) SASE_INLINED { return w.data + (k * b.n + columns.begin); };
    pack_b_rows(b.arithmetic, words_of(b).from_panel(columns.begin), row, b.k, size(columns));
  };
  pack(call.direction[direction].w_ih), pack(call.direction[direction].w_hh);
}

inline void quantize_weight(const PackedB& b) { quantize_b(b, kUniform); }

// Calls body(columns) on blocks of a weight, upwards and downwards in turn. Of a weight that does
// not fit the cache, each step then starts with the blocks that are still there.
template <class Body>
SASE_INLINE void each_block_in_turn(Range columns, Index depth, bool& downwards, Body body) {
  constexpr Index kBlockFloats = 32 * 1024;
  if (size(columns) * depth <= 2 * kBlockFloats) return body(columns);
  const Index width = max(1, kBlockFloats / depth / kNrMultiple) * kNrMultiple;
  const Index first = columns.begin / width, last = (columns.end - 1) / width;
  downwards = !downwards;
  for (Index i = first; i <= last; ++i) {
    const Index left = (downwards ? first + last - i : i) * width;
    body(Range{max(left, columns.begin), min(left + width, columns.end)});
  }
}

// A task's columns of C = A Wᵀ, which has forward's order and gate_stride.
inline void times_transposed(const Call& call, Task& task, float* c, OperandA a, Index rows,
                             const Weight& w, bool& downwards, Prefetch* prefetch = nullptr) {
  const PackedB& b = w.packed;
  const Index stride = gate_stride(call);
  const Range columns = {task.units.begin * gates(call),
                         round_up(task.units.end * gates(call), kLanes)};
  const PreparedA prepared = prepare_a(a, rows, b, task.operand, kUniform);
  each_block_in_turn(columns, b.k, downwards, [&](Range block) SASE_INLINED {
    if (b.words) return gemm(row_major(c, stride), kOverwrite, prepared, b, block, prefetch);
    each_run(call, block, [&](Index j, Range run) SASE_INLINED {
      few_rows_by_columns(c + j, stride, a.floats(), w.data + run.begin * b.k, b.k,
                          {rows, size(run), b.k});
    });
  });
}

// Some columns of C = beta C + A W. A has gradients, which no activation follows: any finite ones
// will do.
inline void times_weight(Matrix c, Beta beta, OperandA a, Index rows, const Weight& w,
                         Range columns, float* operand, bool& downwards,
                         Prefetch* prefetch = nullptr) {
  const PackedB& b = w.packed;
  if (!b.words) {
    const auto row = [&](Index k) { return w.data + (k * b.n + columns.begin); };
    return few_rows_by_rows(c.at(0, columns.begin), c.row_stride, beta, a.floats(), row,
                            {rows, size(columns), b.k});
  }
  const PreparedA prepared = prepare_a(a, rows, b, operand, kFinite);
  each_block_in_turn(columns, b.k, downwards, [&](Range block) SASE_INLINED {
    gemm(c, beta, prepared, b, block, prefetch);
  });
}

}  // namespace
}  // namespace sase::recurrent
