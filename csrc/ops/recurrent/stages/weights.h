// The products with the weights, which are packed on every call or read in place.
//
// Forward multiplies by Wᵀ, with the gates of each group of units side by side, so that a thread's
// units are one range of columns. Backward multiplies by W, whose rows keep torch's order.
#pragma once

#include "ops/recurrent/stages/layout.h"

namespace sase::recurrent {
namespace {

// The row of W that is a column of forward's product. The last unit fills up its group.
SASE_INLINE Index row_of_column(const Call& call, Index column) {
  const Index block = column / kGroup, group = call.lstm ? block / 4 : block / 3;
  const Index gate = block - group * gates(call);
  return gate * call.units + min(group * kGroup + column % kGroup, call.units - 1);
}

inline void pack_bias(const Call& call, float* to, TypedPointer bias) {
  std::memset(to, 0, gate_stride(call) * sizeof *to);
  for (Index gate = 0; bias && gate < gates(call); ++gate) {
    each_vector(bias + gate * call.units, 1, call.units, [&](Index unit, Vec x) SASE_INLINED {
      store(to + interleaved(unit, gate, gates(call)), x);
    });
  }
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
      return (w.data + row_of_column(call, columns.begin + j) * b.k).data;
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
inline void times_transposed(const Call& call, Task& task, float* c, StridedView a, Index rows,
                             const Weight& w, bool& downwards) {
  const PackedB& b = w.packed;
  const Index stride = gate_stride(call);
  const Range columns = {task.units.begin * gates(call),
                         round_up(task.units.end, kGroup) * gates(call)};
  const PreparedA prepared = prepare_a(a, rows, b, task.operand, kUniform);
  each_block_in_turn(columns, b.k, downwards, [&](Range block) SASE_INLINED {
    if (b.words) return gemm(row_major(c, stride), kOverwrite, prepared, b, block);
    for (Index j = block.begin; j < block.end; j += kGroup) {
      const Index first = row_of_column(call, j), last = row_of_column(call, j + kGroup - 1);
      few_rows_by_columns(c + j, stride, a, w.data + first * b.k, b.k,
                          {rows, last + 1 - first, b.k});
    }
  });
}

// Some columns of C += A W. A has gradients, which no activation follows: any finite ones will do.
inline void add_product(Matrix c, StridedView a, Index rows, const Weight& w, Range columns,
                        float* operand, bool& downwards) {
  const PackedB& b = w.packed;
  if (!b.words) {
    return few_rows_by_rows(c.at(0, columns.begin), c.row_stride, a, w.data + columns.begin, b.n,
                            {rows, size(columns), b.k});
  }
  const PreparedA prepared = prepare_a(a, rows, b, operand, kFinite);
  each_block_in_turn(columns, b.k, downwards,
                     [&](Range block) SASE_INLINED { gemm(c, kAccumulate, prepared, b, block); });
}

}  // namespace
}  // namespace sase::recurrent
