// The arguments of y = dropout(activation(x Wᵀ + b)). They mirror the named tuples in
// sase_fast/_ops/linear/. Every tensor is contiguous.
#pragma once

#include "base/record.h"

namespace sase::linear {

enum Activation : Index { kIdentity, kRelu, kGelu, kTanh };  // as ACTIVATIONS in types.py

// clang-format off
#define SASE_LINEAR_SETTINGS(X)                                                                  \
  X(Index, tokens)          /* padding included */                                               \
  X(Index, in_features)                                                                          \
  X(Index, out_features)                                                                         \
  X(Activation, activation)                                                                      \
  X(Index, drop)            /* dropout's rate, in units of 2^-24 */                              \
  X(bool, bfloat16)         /* the products may round their operands to bfloat16 */              \
  X(bool, tf32)                                                                                  \
  X(bool, always_int16)     /* these four are for tests, and overrule the plan */                \
  X(bool, always_bfloat16)                                                                       \
  X(Index, token_parts)                                                                          \
  X(Index, column_parts)

#define SASE_LINEAR_INPUTS(X)                                                                    \
  X(TypedPointer, x)            /* [tokens, in_features] */                                      \
  X(TypedPointer, weight)       /* [out_features, in_features] */                                \
  X(TypedPointer, bias)         /* [out_features], or null */                                    \
  X(const std::uint8_t*, mask)  /* [tokens], or null */                                          \
  X(const Index*, seeds)        /* the first is dropout's */

// For backward, `saved` has z = x Wᵀ + b in float32, or for ReLU only a byte: whether z > 0.
#define SASE_LINEAR_OUTPUTS(X)                                                                   \
  X(TypedPointer, y)  /* [tokens, out_features] */                                               \
  X(void*, saved)     /* likewise, or null */
// clang-format on

SASE_RECORD(Settings, SASE_LINEAR_SETTINGS);

// Gradients have the records of their tensors, with null for any that is not wanted. The bias's
// gradient is float32.
SASE_RECORD(Inputs, SASE_LINEAR_INPUTS);
SASE_RECORD(Outputs, SASE_LINEAR_OUTPUTS);

}  // namespace sase::linear
