// One call into the kernel. sase_fast/_cpp.py lists the same fields in the same order.
#pragma once

#include <cstdint>

namespace sase {

using Index = std::int64_t;

enum Dtype : Index { kFloat32, kBFloat16, kFloat16 };

struct Strides {
  Index batch, token, feature;  // in elements
};

struct Sizes {
  Index batch, n;   // h is [batch, n, d]; a packed h has batch = 1
  Index sequences;  // B, which differs from batch only when packed
  Index d, da, r, dv;
  Dtype dtype;  // of h, values and their gradients; all else is float32
  Strides h, values;
  Index relu;
  Index input_drop, hidden_drop;  // dropout rates in units of 2^-24
  Dtype shift_dtype;              // what shifted scores are rounded to
};

// Gradients of the scorer's parameters.
struct WeightGrads {
  float *w1, *w2, *b1, *b2, *wg, *bg;
};

// Contiguous, but for h and values. Null means absent or not wanted.
struct Buffers {
  const void* h;
  const float *w1, *w2, *b1, *b2, *wg, *bg;
  const void* values;
  const std::uint8_t* mask;  // [batch, n]
  const Index* offsets;      // [B + 1]
  const Index* seeds;        // [3]: input, activation and gate dropout
  const float* shift;        // [batch, n], added to every hop's scores

  // Forward writes these; backward reads max, sum, scores and hidden.
  float* m;       // [B, r, dv]
  float* max;     // [B, r]
  float* sum;     // [B, r]
  float* gram;    // [B, r, r]
  float* scores;  // [batch, r, n]
  float* hidden;  // [real tokens / kGroup, units, kGroup], before gating and dropout

  // Backward only.
  const float* dm;       // [B, r, dv]
  const float* q;        // [B, r, r]: dG + dG^T
  const float* delta;    // [B, r]
  const float* dscores;  // [batch, r, n]
  void* dh;
  WeightGrads dw;
  void* dvalues;
};

struct Call : Sizes {
  Buffers at;
  Index units;  // rows of the hidden layer: da, or 2 da with a gate
};

}  // namespace sase
