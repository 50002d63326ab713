// The arguments of one LSTM or GRU layer, in one or both directions. They mirror the named tuples
// in sase_fast/_ops/recurrent/. D is the number of directions, and G of gates.
#pragma once

#include "base/record.h"

namespace sase::recurrent {

// A packed batch comes as one sequence of all its tokens, with batch_sizes.
// clang-format off
#define SASE_RECURRENT_SETTINGS(X)                                                               \
  X(bool, lstm)             /* or else a GRU */                                                  \
  X(Index, sequences)       /* B */                                                              \
  X(Index, n)               /* the padded length, or the length of batch_sizes */                \
  X(Index, features)        /* 0 if x is the projection already, and there is no w_ih */         \
  X(Index, units)                                                                                \
  X(Index, directions)                                                                           \
  X(Dtype, input_dtype)     /* of x and its gradient */                                          \
  X(Dtype, output_dtype)    /* of the output and its gradient */                                 \
  X(bool, bfloat16)         /* the products may round their operands to bfloat16 */              \
  X(bool, tf32)                                                                                  \
  X(bool, always_int16)     /* these four are for tests, and overrule the plan */                \
  X(bool, always_bfloat16)                                                                       \
  X(Index, batch_parts)                                                                          \
  X(Index, unit_parts)

#define SASE_RECURRENT_INPUTS(X)                                                                 \
  X(Tokens, x)                  /* [n, B, features], or [n, B, D G units] */                     \
  X(TypedPointer, h0)           /* [D, B, units], or null for zeros */                           \
  X(TypedPointer, c0)                                                                            \
  X(TypedPointer, w_ih)         /* [G units, features] */                                        \
  X(TypedPointer, w_hh)         /* [G units, units] */                                           \
  X(TypedPointer, b_ih)         /* [G units], or null */                                         \
  X(TypedPointer, b_hh)                                                                          \
  X(TypedPointer, w_ih_reverse)                                                                  \
  X(TypedPointer, w_hh_reverse)                                                                  \
  X(TypedPointer, b_ih_reverse)                                                                  \
  X(TypedPointer, b_hh_reverse)                                                                  \
  X(const Index*, lengths)      /* [B], or null */                                               \
  X(const Index*, batch_sizes)  /* [n], or null */

#define SASE_RECURRENT_OUTPUTS(X)                                                                \
  X(Tokens, output)    /* [n, B, D units] */                                                     \
  X(TypedPointer, hn)  /* [D, B, units] */                                                       \
  X(TypedPointer, cn)                                                                            \
  X(float*, saved)     /* [D, real tokens, saved_floats], for backward, or null */
// clang-format on

SASE_RECORD(Settings, SASE_RECURRENT_SETTINGS);

// Gradients have the records of their tensors, with null for any that is absent or not wanted.
// What a kernel writes is dense, with contiguous features. The weights' gradients are float32.
SASE_RECORD(Inputs, SASE_RECURRENT_INPUTS);
SASE_RECORD(Outputs, SASE_RECURRENT_OUTPUTS);

}  // namespace sase::recurrent
