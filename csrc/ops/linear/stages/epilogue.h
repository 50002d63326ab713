// What becomes of a product's rows on their way from the registers to the caller's tensor.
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
struct Destination {
  const Call& call;
  TypedPointer to;
  Index width;
  Index first_token, first_column;
  const float* bias;  // from first_column on, in whole vectors; or null
  Activation activation;
  void* saved;
  DropoutHash dropout;
};

// Replaces z by its activation.
template <int N>
SASE_INLINE void activate(Activation activation, Vec (&z)[N], void* saved, Index at, Index left) {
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
  Vec slope[N];
  activation == kGelu ? gelu(z, slope) : tanh(z);
}

// Not inlined: one copy serves every activation, dtype and arithmetic.
template <int N>
__attribute__((noinline)) void finish(const Destination& d, const Vec (&sums)[N], Index i,
                                      Index column) {
  const Index row = row_of(d.call, d.first_token + i), first = d.first_column + column;
  const Index at = row * d.width + first, left = d.width - first;
  Vec z[N];
  SASE_EACH(j) z[j] = d.bias ? sums[j] + load(d.bias + column + j * kLanes) : sums[j];
  activate(d.activation, z, d.saved, at, left);
  if (d.dropout.active()) {
    const std::uint32_t key = d.dropout.key(row);
    SASE_EACH(j) z[j] *= d.dropout.along_row(key, first + j * kLanes);
  }
  with_dtype(d.to.dtype, [&](auto type) SASE_INLINED {
    using Type = decltype(type);
    auto* to = static_cast<typename Type::Element*>(d.to.data) + at;
    SASE_EACH(j) __builtin_prefetch(to + kMr * d.width + j * kLanes, 1);  // the tile below
    SASE_EACH(j) write_lanes<Type>(to + j * kLanes, z[j], left - j * kLanes);
  });
}

struct Epilogue {
  static constexpr bool kStoresC = false;
  const Destination* destination;

  template <int N>
  SASE_INLINE void operator()(Vec (&values)[N], Index row, Index column) const {
    finish(*destination, values, row, column);
  }
};

// For a product that was made without one.
inline void finish_stored(const Destination& to, Matrix c, Index rows, Index columns) {
  for (Index j = 0; j < columns; j += kNr) {
    apply_epilogue(c, {0, rows}, {j, min(j + kNr, columns)}, Epilogue{&to});
  }
}

}  // namespace
}  // namespace sase::linear
