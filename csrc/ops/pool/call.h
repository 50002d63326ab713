// One call into the kernel.
#pragma once

#include "gemm/types.h"
#include "ops/pool/args.h"

namespace sase::pool {

// Where a sequence lies: positions [begin, end) of one row of h, its padding included.
struct Span {
  Index batch, begin, end;
};

// w1 above the gate's weight, as integers. They are made afresh for each call.
struct Int16Weights {
  Equilibration by_feature, by_unit;
  float *rows, *columns;  // for the projection, and for the gradient of h
  float* max_error;       // one number: the deviation allowed in Z
};

// Sums over some tokens, for the gradients that are wanted.
struct WeightGradients {
  float *w1, *w2, *b1, *b2, *gate_weight, *gate_bias;
};

struct Call : KernelSettings {
  Inputs in;
  Outputs out;
  GradOutputs grad_out;  // backward only, as is grad
  Gradients grad;

  // The driver works out the rest.
  Index units;                // rows of the hidden layer: da, or 2 da with a gate
  Index vector_width;         // the kernel's, in floats
  const Span* spans;          // [B]
  float* delta;               // [B, r], if it is summed ahead
  TypedPointer q;             // [B, r, r], when a gradient arrives on G or P
  Arithmetic arithmetic;      // of the projection and of backward's two large products
  Arithmetic hop_arithmetic;  // of the products that have r as a size
  Int16Weights int16;
  float* w1t;         // forward: w1 above the gate's weight, transposed and in panels, if that pays
  bool packs_tokens;  // whether a tile's tokens are copied even if they could be read in place
  bool packs_w1_as_used;  // backward: each thread packs blocks of it, in place of one shared copy
  bool sums_delta_in_tiles;  // backward: tiles hold whole sequences, and delta is rowsum(A dA)
};

}  // namespace sase::pool
