// Merging partial softmaxes. With w_c the share of chunk c in a hop's softmax sum:
// M = sum w_c M_c and G = sum (w_c w_c^T) G_c.
#pragma once

#include <vector>

#include "ops/pool/kernel.h"

namespace sase::pool {

// Merges each sequence's chunks into its first, in token order and in float64, and writes an M
// that is wanted in 16 bits.
void merge_chunks(const Kernel& kernel, const Call& call, const std::vector<Chunk>& chunks,
                  Index threads);

}  // namespace sase::pool
