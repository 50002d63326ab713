// Every field that crosses from Python, listed once. The bindings fill these structs from the named
// tuples with the same names in sase_fast/_ops/pool.
//
// A null pointer means absent, or not wanted.
#pragma once

#include "base/dtype.h"
#include "base/record.h"

namespace sase::pool {

// clang-format off
#define SASE_SETTINGS(X)                                                                         \
  X(Index, batch)          /* h is [batch, n, d] */                                              \
  X(Index, n)                                                                                    \
  X(Index, sequences)      /* B, which differs from batch only when packed */                    \
  X(Index, d)                                                                                    \
  X(Index, da)                                                                                   \
  X(Index, r)                                                                                    \
  X(Index, dv)             /* the width of what is pooled */                                     \
  X(bool, gated)                                                                                 \
  X(bool, relu)                                                                                  \
  X(bool, gelu)                                                                                  \
  X(Index, input_drop)     /* dropout rates, in units of 2^-24 */                                \
  X(Index, hidden_drop)                                                                          \
  X(bool, dm_to_values_only)  /* M = A.detach() h: dM does not reach A */                        \
  X(bool, may_sum_delta_in_tiles) /* see skip_m.py */                                            \
  X(bool, tf32)            /* the large products may take 16-bit integers */                     \
  X(bool, always_int16)    /* and do so even where it is slower, for tests */                    \
  X(bool, always_bfloat16) /* for tests: bfloat16 products on any CPU */                         \
  X(bool, hidden_is_seen)  /* by more than backward, so that its unused rows must be defined */  \
  X(bool, casts_weights)   /* forward under autocast: float32 ones are cast to `dtype` */        \
  X(Dtype, dtype)          /* of tokens, their gradients and the attention */                    \
  X(Dtype, input_dtype)    /* of tokens in memory: that, or float32 that forward casts to it */  \
  X(Dtype, shift_dtype)    /* what shifted scores are rounded to */

#define SASE_INPUTS(X)                                                                           \
  X(Tokens, h)                  /* without w1, h is the projection already */                    \
  X(TypedPointer, w1)           /* [da, d] */                                                    \
  X(TypedPointer, w2)           /* [r, da] */                                                    \
  X(TypedPointer, b1)                                                                            \
  X(TypedPointer, b2)                                                                            \
  X(TypedPointer, gate_weight)                                                                   \
  X(TypedPointer, gate_bias)                                                                     \
  X(Tokens, values)                                                                              \
  X(Tokens, gate)               /* the gate's projection, when h is one */                       \
  X(const std::uint8_t*, mask)  /* [batch, n] */                                                 \
  X(const Index*, lengths)      /* [B] */                                                        \
  X(const Index*, cu_seqlens)   /* [B + 1]; batch is then 1 */                                   \
  X(const Index*, seeds)        /* [3]: input, activation and gate dropout */                    \
  X(const float*, shift)        /* [batch, n], added to every hop's scores */

// Forward writes these, and backward reads all but the attention and the penalty.
#define SASE_OUTPUTS(X)                                                                          \
  X(TypedPointer, m)    /* [B, r, dv]; in 16 bits only if backward does not read it */           \
  X(float*, max)        /* [B, r] */                                                             \
  X(float*, sum)        /* [B, r] */                                                             \
  X(float*, gram)       /* [B, r, r] */                                                          \
  X(float*, scores)     /* [batch, r, n] */                                                      \
  X(void*, attention)   /* [batch, r, n] */                                                      \
  X(float*, penalty)    /* [B] */                                                                \
  X(TypedPointer, hidden)  /* before gating and dropout: see stages/saved_hidden.h */

// The gradients of the outputs.
#define SASE_GRAD_OUTPUTS(X)                                                                     \
  X(TypedPointer, dm)                                                                            \
  X(const float*, dsum)                                                                          \
  X(const float*, dgram)                                                                         \
  X(const float*, dscores)                                                                       \
  X(TypedPointer, dattention)                                                                    \
  X(const float*, dpenalty)

// The gradients of the inputs. Or else that of S or of A alone, [batch, r, n].
#define SASE_GRADIENTS(X)                                                                        \
  X(void*, h)                                                                                    \
  X(TypedPointer, w1)                                                                            \
  X(TypedPointer, w2)                                                                            \
  X(TypedPointer, b1)                                                                            \
  X(TypedPointer, b2)                                                                            \
  X(TypedPointer, gate_weight)                                                                   \
  X(TypedPointer, gate_bias)                                                                     \
  X(void*, values)                                                                               \
  X(void*, gate)                                                                                 \
  X(float*, scores)                                                                              \
  X(float*, attention)
// clang-format on

SASE_RECORD(KernelSettings, SASE_SETTINGS);
SASE_RECORD(Inputs, SASE_INPUTS);
SASE_RECORD(Outputs, SASE_OUTPUTS);
SASE_RECORD(GradOutputs, SASE_GRAD_OUTPUTS);
SASE_RECORD(Gradients, SASE_GRADIENTS);

}  // namespace sase::pool
