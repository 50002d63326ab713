// One call into the kernel.
#pragma once

#include "terms/fields.h"

namespace sase {

// Where a sequence lies: positions [begin, end) of one row of h, its padding included.
struct Span {
  Index batch, begin, end;
};

// How the projection and backward's two large products multiply. Pairs of 16-bit integers take two
// instructions, or one with VNNI.
enum ProductKind { kFloat32Product, kPairsProduct, kVnniProduct };

// Multiply-adds done on integers, and those of the same calls that were left in float32.
struct Tally {
  Index rounded, refused;
};

struct Product {
  ProductKind kind;
  Tally* tally;
};

// Factors along a product's depth, for one operand and the other. See products/round.h.
struct Balance {
  float *norms, *inverses;
};

// w1 above the gate's weight, as integers. They are made afresh for each call.
struct RoundedWeights {
  Balance by_feature, by_unit;
  float *rows, *columns;  // for the projection, and for the gradient of h
  float* most_error;      // one number: the deviation allowed in Z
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
  Product product;
  RoundedWeights rounded;
};

}  // namespace sase
