// What becomes of a product's rows on their way to the caller's tensor.
#pragma once

#include "gemm/gemm.h"
#include "ops/linear/kernel.h"
#include "simd/dropout.h"
#include "simd/maths.h"

namespace sase::linear {
namespace {

SASE_INLINE Index row_of(const Call& call, Index token) {
  return call.real ? call.real[token] : token;
}

// Row i and column j of the product are `first_token + i` and `first_column + j` of `to`.
struct Epilogue {
  static constexpr bool kStoresC = false;
  const Call& call;
  TypedPointer to;
  Arithmetic arithmetic;
  Index width;
  Index first_token, first_column;
  const float* bias;  // from first_column on, in whole vectors; or null
  Activation activation;
  void* saved;
  DropoutHash dropout;

  template <int N>
  SASE_INLINE void operator()(Vec (&z)[N], Index i, Index column) const;
};

// Replaces z by its activation, which will be rounded to `dtype`.
template <int N>
SASE_INLINE void activate(Activation activation, Dtype dtype, Vec (&z)[N], void* saved, Index at,
                          Index left) {
  if (activation == kIdentity) return;
  if (activation == kRelu) {
    if (auto* flags = static_cast<std::uint8_t*>(saved)) {
      SASE_EACH(j) write_flags(flags + at + j * kLanes, ~(z[j] <= 0.f), left - j * kLanes);
    }
    return relu(z);
  }
  if (auto* floats = static_cast<float*>(saved)) {
    SASE_EACH(j) write_lanes<Float32>(floats + at + j * kLanes, z[j], left - j * kLanes);
  }
  if (activation != kGelu) return tanh(z);
  Vec slope[N];
  dtype == kFloat32 ? gelu(z, slope) : gelu_for_16_bits(z);
}

template <int N>
SASE_INLINE void Epilogue::operator()(Vec (&z)[N], Index i, Index column) const {
  const Index row = row_of(call, first_token + i), first = first_column + column;
  const Index at = row * width + first, left = width - first;
  if (bias) SASE_EACH(j) z[j] += load(bias + column + j * kLanes);
  activate(activation, to.dtype, z, saved, at, left);
  if (dropout.active()) {
    const std::uint32_t key = dropout.key(row);
    SASE_EACH(j) z[j] *= dropout.along_row(key, first + j * kLanes);
  }
  with_result_dtype(to.dtype, arithmetic, [&](auto type) SASE_INLINED {
    using Type = decltype(type);
    auto* target = static_cast<typename Type::Element*>(to.data) + at;
    SASE_EACH(j) __builtin_prefetch(target + kMr * width + j * kLanes, 1);  // the tile below
    SASE_EACH(j) write_lanes<Type>(target + j * kLanes, z[j], left - j * kLanes);
  });
}

// On a stored product, and not in the micro-kernel: an activation is a long chain of steps, and
// needs twice a register tile's vectors to hide their latency.
inline void finish_stored(const Epilogue& epilogue, Matrix c, Index rows, Index columns) {
  constexpr int N = 2 * kNrVectors;
  const Index whole = columns / (N * kLanes) * (N * kLanes);
  for (Index i = 0; i < rows; ++i) {
    for (Index first = 0; first < whole; first += N * kLanes) {
      Vec z[N];
      SASE_EACH(j) z[j] = load(c.data + i * c.row_stride + first + j * kLanes);
      epilogue(z, i, first);
    }
  }
  for (Index j = whole; j < columns; j += kNr) {
    apply_epilogue(c, {0, rows}, {j, min(j + kNr, columns)}, epilogue);
  }
}

}  // namespace
}  // namespace sase::linear
