// y = dropout(activation(x Wᵀ + b)), for one task.
#pragma once

#include "ops/linear/stages/epilogue.h"

namespace sase::linear {
namespace {

// Calls body(part) on parts of equal size, none above `limit`, that start at multiples of
// `granule`.
template <class Body>
SASE_INLINE void each_part(Range all, Index limit, Index granule, Body body) {
  if (!size(all)) return;
  const Index step = min(limit, round_up(even_depth(size(all), limit), granule));
  for (Index i = all.begin; i < all.end; i += step) body(Range{i, min(i + step, all.end)});
}

// Whether no padding lies between them.
SASE_INLINE bool are_adjacent(const Call& call, Range tokens) {
  return row_of(call, tokens.end - 1) - row_of(call, tokens.begin) == size(tokens) - 1;
}

// Some tokens of x: where they lie if the arithmetic can read them, or else gathered as floats.
inline OperandA read_tokens(const Call& call, const Task& task, Range tokens) {
  const Index k = call.in_features;
  const bool readable = call.in.x.dtype == kFloat32 || is_bfloat16(task.weight.arithmetic);
  if (readable && are_adjacent(call, tokens)) {
    return row_major_a(call.in.x, k).from(row_of(call, tokens.begin), 0);
  }
  for (Index i = 0; i < size(tokens); ++i) {
    convert({task.a + i * padded_stride(k), kFloat32},
            call.in.x + row_of(call, tokens.begin + i) * k, k);
  }
  return {task.a, padded_stride(k), 1};
}

// The memory of the tokens that follow, if it is in one piece.
inline ByteRange bytes_after(const Call& call, TypedPointer tensor, Index width, Range tokens,
                             Index end) {
  const Index count = min(size(tokens), end - tokens.end);
  if (!count) return {};
  const Index first = row_of(call, tokens.end);
  const Index rows = are_adjacent(call, {tokens.end, tokens.end + count}) ? count : 0;
  return {static_cast<const char*>((tensor + first * width).data),
          static_cast<const char*>((tensor + (first + rows) * width).data)};
}

inline void forward(const Call& call, const Task& task) {
  const Index k = call.in_features, n = call.out_features;
  const bool flat = flattens_rows(call) && task.block == n && task.weight.words;
  const Matrix c = row_major(task.c, flat ? n : padded_stride(task.block));
  each_part(task.columns, task.block, kNrMultiple, [&](Range columns) {
    const TypedPointer weight = call.in.weight + columns.begin * k;
    PackedB b = task.weight;
    b.n = size(columns);
    if (b.words) {
      const auto column = [=](Index j) SASE_INLINED { return (weight + j * k).data; };
      pack_b_columns(b.arithmetic, words_of(b), weight.dtype, column, k, b.n);
      quantize_b(b, kUniform);
    }
    if (call.in.bias) {
      const Index count = flat ? min(kRows, size(task.tokens)) * n : b.n;
      store(task.bias + (count - 1) / kLanes * kLanes, Vec{});
      convert({task.bias, kFloat32}, call.in.bias + columns.begin, b.n);
      for (Index i = b.n; i < count; ++i) task.bias[i] = task.bias[i - n];
    }
    each_part(task.tokens, kRows, kMr, [&](Range tokens) {
      const OperandA x = read_tokens(call, task, tokens);
      Epilogue y = {call,
                    call.out.y,
                    b.arithmetic,
                    n,
                    tokens.begin,
                    columns.begin,
                    call.in.bias ? task.bias : nullptr,
                    call.activation,
                    call.out.saved,
                    {call.drop, call.in.seeds}};
      if (b.words) {
        ByteRange next = bytes_after(call, call.in.x, k, tokens, task.tokens.end);
        Prefetch prefetch = {&next, &next + 1};
        gemm(c, kOverwrite, prepare_a(x, size(tokens), b, task.operand, kUniform), b, {0, b.n},
             &prefetch);
      } else {
        few_rows_by_columns(c.data, c.row_stride, x.floats(), weight, k, {size(tokens), b.n, k});
      }
      if (!flat) return finish_stored(y, c, size(tokens), b.n);
      y.first_token = 0, y.first_column = tokens.begin * n, y.width = tokens.end * n;
      finish_stored(y, c, 1, size(tokens) * n);
    });
  });
}

}  // namespace
}  // namespace sase::linear
