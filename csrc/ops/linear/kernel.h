// What the driver and the stages share.
//
// Each pass is a grid of independent tasks: the real tokens, by the columns of its result. Those
// are the outputs in forward, and the features in backward. A task packs its own part of the
// weight.
#pragma once

#include "gemm/types.h"
#include "ops/linear/args.h"

namespace sase::linear {

constexpr Index kRows = 96;                    // of one product
constexpr Index kDepth = 256;                  // tokens of one product for the weight's gradient
constexpr Index kMaxBlock = 22 * kNrMultiple;  // columns

struct Call : Settings {
  Inputs in, grad;
  Outputs out, grad_out;
  const Index* real;  // the rows of the real tokens, or null if all are
};

// A short row fills few lanes, and too few vectors to hide an activation's latency. Where no mask
// or dropout tells rows apart, the elementwise steps take a tile's rows as one long row.
static constexpr bool flattens_rows(const Call& call) {
  return call.out_features < kNrMultiple && !call.real && !call.drop;
}

struct Task {
  Range tokens;  // counted among the real ones
  Range columns;
  Index block;     // columns that are packed at a time
  PackedB weight;  // room for such a block. With no words, the weight is read in place.
  float* a;        // a tile of x in forward, and of dz in backward
  float* operand;  // for prepare_a
  float* c;        // [kRows, padded_stride(block)], for a product before its epilogue
  float* bias;     // forward's; repeated for kRows rows, if they are flattened

  // Backward's. Tasks with the same tokens share the sums, each with its own part of dW and db.
  Range outputs, features;  // that part's rows and columns
  PackedB x;                // room for kDepth tokens of the widest block
  float* transposed;        // [kRows, padded_stride(kDepth)]
  float *dweight, *dbias;
  bool rounds_dweight;  // it has all the tokens, and writes the finished sums in 16 bits
};

struct Kernel {
  void (*forward)(const Call&, const Task&);
  void (*backward)(const Call&, const Task&);
  void (*convert)(TypedPointer to, TypedPointer from, Index count);
};

}  // namespace sase::linear
