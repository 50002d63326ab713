// One call into the kernel.
#pragma once

#include "terms/fields.h"

namespace sase {

// Where a sequence lies: positions [begin, end) of one row of h, its padding included.
struct Span {
  Index batch, begin, end;
};

struct Call : Settings {
  Inputs in;
  Outputs out;
  Arriving arriving;  // backward only, as is grad
  Gradients grad;

  // The driver works out the rest.
  Index units;        // rows of the hidden layer: da, or 2 da with a gate
  const Span* spans;  // [B]
  float* delta;       // [B, r]
  float* q;           // [B, r, r], when a gradient arrives on G or P
};

}  // namespace sase
