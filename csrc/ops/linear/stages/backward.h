// For one task's tokens and features:
//
//   dz = dy ∘ dropout ∘ activation'(z)      dx = dz W      dW += dzᵀ x      db += Σ dz
#pragma once

#include "ops/linear/stages/forward.h"

namespace sase::linear {
namespace {

// Multiplies g by the activation's slope, for `count` outputs from `at` on.
template <int N>
SASE_INLINE void times_slope(Vec (&g)[N], Activation activation, const void* saved, Index at,
                             Index count) {
  if (activation == kIdentity) return;
  if (activation == kRelu) {
    const auto* flags = static_cast<const std::uint8_t*>(saved) + at;
    SASE_EACH(j) g[j] = read_flags(flags + j * kLanes, count - j * kLanes) ? g[j] : Vec{};
    return;
  }
  const float* floats = static_cast<const float*>(saved) + at;
  Vec z[N], slope[N];
  SASE_EACH(j) z[j] = read_lanes<Float32>(floats + j * kLanes, 1, count - j * kLanes);
  if (activation == kGelu) {
    gelu(z, slope);
  } else {
    tanh(z);
    SASE_EACH(j) slope[j] = 1.f - z[j] * z[j];
  }
  SASE_EACH(j) g[j] *= slope[j];
}

// Into the task's buffer, with a row for each token. Only dx needs all the outputs.
inline Matrix through_activation(const Call& call, const Task& task, Range tokens) {
  const bool flat = flattens_rows(call);
  const Index n = call.out_features;
  const Index rows = flat ? 1 : size(tokens);
  const Range wanted = flat ? Range{0, size(tokens) * n} : call.grad.x ? Range{0, n} : task.outputs;
  const Matrix dz = row_major(task.a, flat ? n : padded_stride(n));
  const DropoutHash dropout(call.drop, call.in.seeds);
  const Activation activation = call.activation;
  with_dtype(call.grad_out.y.dtype, [&](auto type) {
    using Type = decltype(type);
    for (Index i = 0; i < rows; ++i) {
      const Index row = row_of(call, tokens.begin + i);
      const auto* dy = static_cast<const typename Type::Element*>(call.grad_out.y.data) + row * n;
      const void* const saved = call.out.saved;
      const std::uint32_t key = dropout.key(row);
      float* const to = dz.at(i, 0);
      const auto vectors = [&](auto how_many, Index first, Index count) SASE_INLINED {
        constexpr int N = decltype(how_many)::value;
        Vec g[N];
        SASE_EACH(j) g[j] = read_lanes<Type>(dy + first + j * kLanes, 1, count - j * kLanes);
        if (dropout.active()) SASE_EACH(j) g[j] *= dropout.along_row(key, first + j * kLanes);
        times_slope(g, activation, saved, row * n + first, count);
        SASE_EACH(j) store(to + first + j * kLanes, g[j]);
      };
      Index j = wanted.begin;
      for (; j + kNr <= wanted.end; j += kNr) vectors(Constant<kNrVectors>{}, j, kNr);
      for (; j < wanted.end; j += kLanes) vectors(Constant<1>{}, j, wanted.end - j);
    }
  });
  return dz;
}

// The micro-kernel writes dx itself, unless padding lies between its rows.
inline void input_gradient(const Call& call, const Task& task, const PackedB& w, Matrix dz,
                           Range tokens, Range columns) {
  const Index k = call.in_features;
  const Matrix c = row_major(task.c, padded_stride(task.block));
  each_part(tokens, kRows, kMr, [&](Range some) {
    const OperandA a = {dz.at(some.begin - tokens.begin, 0), dz.row_stride, 1};
    if (w.words) {
      const PreparedA prepared = prepare_a(a, size(some), w, task.operand, kFinite);
      if (are_adjacent(call, some)) {
        const TypedPointer dx = call.grad.x + (row_of(call, some.begin) * k + columns.begin);
        return gemm(c, kOverwrite, prepared, w, {0, w.n}, nullptr,
                    WriteTo{dx, w.n, k, w.arithmetic});
      }
      gemm(c, kOverwrite, prepared, w, {0, w.n});
    } else {
      const auto row = [&](Index i) { return call.in.weight + (i * k + columns.begin); };
      few_rows_by_rows(c.data, c.row_stride, kOverwrite, a.floats(), row, {size(some), w.n, w.k});
    }
    const Epilogue dx = {call,          call.grad.x, w.arithmetic, k,       some.begin,
                         columns.begin, nullptr,     kIdentity,    nullptr, {0, nullptr}};
    finish_stored(dx, c, size(some), w.n);
  });
}

// db and dW. Each block of the columns of dz is fetched once for both.
inline void parameter_gradients(const Call& call, const Task& task, Matrix dz, Range tokens,
                                Range columns) {
  const Index k = call.in_features;
  const auto token = [&](Index i) {
    return call.in.x + (row_of(call, tokens.begin + i) * k + columns.begin);
  };
  const PackedB x =
      task.dweight ? pack_and_quantize_rows(task.x, size(tokens), size(columns), token) : PackedB{};
  const bool first = tokens.begin == task.tokens.begin;
  const Matrix transposed = row_major(task.transposed, padded_stride(kDepth));
  const Beta beta = first ? kOverwrite : kAccumulate;
  ByteRange next[] = {
      bytes_after(call, call.grad_out.y, call.out_features, tokens, task.tokens.end),
      task.dweight ? bytes_after(call, call.in.x, k, tokens, task.tokens.end) : ByteRange{}};
  Prefetch prefetch = {next, next + 2};
  each_part(task.outputs, kRows, kNrMultiple, [&](Range rows) {
    const Matrix from = row_major(dz.data + rows.begin, dz.row_stride);
    if (task.dbias && columns.begin == 0) {
      add_column_sums(task.dbias + rows.begin, first, from, size(tokens), size(rows));
    }
    if (!task.dweight) return;
    const PreparedA a = prepare_a(transpose_a(x.arithmetic, transposed, from, x.k, size(rows)),
                                  size(rows), x, task.operand, kFinite);
    const Index at = rows.begin * k + columns.begin;
    const Matrix c = row_major(task.dweight + at, k);
    if (task.rounds_dweight && tokens.end == task.tokens.end) {
      gemm(c, beta, a, x, {0, x.n}, &prefetch,
           WriteTo{call.grad.weight + at, x.n, k, x.arithmetic});
    } else {
      gemm(c, beta, a, x, {0, x.n}, &prefetch);
    }
  });
}

inline PackedB pack_weight(const Call& call, const Task& task, Range columns) {
  PackedB w = task.weight;
  w.n = size(columns);
  if (!w.words) return w;
  const auto row = [&](Index i) SASE_INLINED {
    return call.in.weight + (i * call.in_features + columns.begin);
  };
  pack_b_rows(w.arithmetic, words_of(w), row, w.k, w.n);
  quantize_b(w, kUniform);
  return w;
}

// One tile's dz is made once. dW packs no weight, so it takes wider blocks than dx.
inline void backward_of_one_tile(const Call& call, const Task& task) {
  const Matrix dz = through_activation(call, task, task.tokens);
  if (call.grad.x) {
    each_part(task.columns, task.block, kNrMultiple, [&](Range columns) {
      input_gradient(call, task, pack_weight(call, task, columns), dz, task.tokens, columns);
    });
  }
  each_part(task.features, kMaxBlock, kNrMultiple,
            [&](Range columns) { parameter_gradients(call, task, dz, task.tokens, columns); });
}

inline void backward(const Call& call, const Task& task) {
  if (size(task.tokens) <= kDepth) return backward_of_one_tile(call, task);
  // With dx, `features` are the task's own columns here: see cuts_dweight_by_rows.
  const Index block = call.grad.x ? task.block : kMaxBlock;
  each_part(task.features, block, kNrMultiple, [&](Range columns) {
    const PackedB w = pack_weight(call, task, columns);
    each_part(task.tokens, kDepth, kMaxLanes, [&](Range tokens) {
      const Matrix dz = through_activation(call, task, tokens);
      if (call.grad.x) input_gradient(call, task, w, dz, tokens, columns);
      parameter_gradients(call, task, dz, tokens, columns);
    });
  });
}

}  // namespace
}  // namespace sase::linear
