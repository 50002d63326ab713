// For one task's tokens and features:
//
//   dz = dy ∘ dropout ∘ activation'(z)      dx = dz W      dW += dzᵀ x      db += Σ dz
#pragma once

#include "ops/linear/stages/forward.h"

namespace sase::linear {
namespace {

SASE_INLINE Vec slope_at(Activation activation, Vec z) {
  Vec value[] = {z}, slope[1];
  if (activation == kGelu) {
    gelu(value, slope);
    return slope[0];
  }
  tanh(value);
  return 1.f - value[0] * value[0];
}

// Into the task's buffer, with a row for each token.
inline Matrix through_activation(const Call& call, const Task& task, Range tokens) {
  const Index n = call.out_features;
  const Matrix dz = row_major(task.a, padded_stride(n));
  const DropoutHash dropout(call.drop, call.in.seeds);
  const Activation activation = call.activation;
  with_dtype(call.grad_out.y.dtype, [&](auto type) {
    using Type = decltype(type);
    for (Index i = 0; i < size(tokens); ++i) {
      const Index row = row_of(call, tokens.begin + i);
      const auto* dy = static_cast<const typename Type::Element*>(call.grad_out.y.data) + row * n;
      const void* const saved = call.out.saved;
      const std::uint32_t key = dropout.key(row);
      float* const to = dz.at(i, 0);
      for (Index j = 0, at = row * n; j < n; j += kLanes, at += kLanes) {
        Vec g = read_lanes<Type>(dy + j, 1, n - j);
        if (dropout.active()) g *= dropout.along_row(key, j);
        if (activation == kRelu) {
          g = read_flags(static_cast<const std::uint8_t*>(saved) + at, n - j) ? g : Vec{};
        } else if (activation != kIdentity) {
          g *= slope_at(activation,
                        read_lanes<Float32>(static_cast<const float*>(saved) + at, 1, n - j));
        }
        store(to + j, g);
      }
    }
  });
  return dz;
}

inline void input_gradient(const Call& call, const Task& task, const PackedB& w, Matrix dz,
                           Range tokens, Range columns) {
  const Matrix c = row_major(task.c, padded_stride(task.block));
  each_part(tokens, kRows, kMr, [&](Range some) {
    const StridedView a = {dz.at(some.begin - tokens.begin, 0), dz.row_stride, 1};
    const Epilogue dx = {call,    call.grad.x, call.in_features, some.begin,  columns.begin,
                         nullptr, kIdentity,   nullptr,          {0, nullptr}};
    if (w.words) {
      return gemm(c, kOverwrite, prepare_a(a, size(some), w, task.operand, kFinite), w, {0, w.n},
                  nullptr, dx);
    }
    std::memset(c.data, 0, size(some) * c.row_stride * sizeof(float));
    few_rows_by_rows(c.data, c.row_stride, a, call.in.weight + columns.begin, call.in_features,
                     {size(some), w.n, w.k});
    finish_stored(dx, c, size(some), w.n);
  });
}

inline void weight_gradient(const Call& call, const Task& task, Matrix dz, Range tokens,
                            Range columns) {
  const Index k = call.in_features;
  const PackedB x = pack_and_quantize_rows(task.x, size(tokens), size(columns), [&](Index i) {
    return call.in.x + (row_of(call, tokens.begin + i) * k + columns.begin);
  });
  const Matrix transposed = row_major(task.transposed, padded_stride(kDepth));
  const Beta beta = tokens.begin == task.tokens.begin ? kOverwrite : kAccumulate;
  ByteRange next[] = {
      bytes_after(call, call.grad_out.y, call.out_features, tokens, task.tokens.end),
      bytes_after(call, call.in.x, k, tokens, task.tokens.end)};
  Prefetch prefetch = {next, next + 2};
  each_part({0, call.out_features}, kRows, kNrMultiple, [&](Range rows) {
    transpose(transposed, row_major(dz.data + rows.begin, dz.row_stride), x.k, size(rows));
    const StridedView a = {transposed.data, transposed.row_stride, 1};
    gemm(row_major(task.dweight + rows.begin * k + columns.begin, k), beta,
         prepare_a(a, size(rows), x, task.operand, kFinite), x, {0, x.n}, &prefetch);
  });
}

inline void backward(const Call& call, const Task& task) {
  each_part(task.columns, task.block, kNrMultiple, [&](Range columns) {
    PackedB w = task.weight;
    w.n = size(columns);
    if (w.words) {
      const auto row = [&](Index i) SASE_INLINED {
        return call.in.weight + (i * call.in_features + columns.begin);
      };
      pack_b_rows(w.arithmetic, words_of(w), row, w.k, w.n);
      quantize_b(w, kUniform);
    }
    each_part(task.tokens, kDepth, kMaxLanes, [&](Range tokens) {
      const Matrix dz = through_activation(call, task, tokens);
      if (task.dbias && columns.begin == 0) {
        add_column_sums(task.dbias, tokens.begin == task.tokens.begin, dz, size(tokens),
                        call.out_features);
      }
      if (call.grad.x) input_gradient(call, task, w, dz, tokens, columns);
      if (task.dweight) weight_gradient(call, task, dz, tokens, columns);
    });
  });
}

}  // namespace
}  // namespace sase::linear
