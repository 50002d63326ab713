// Joining the results of sequences that several tasks or chunks share.
#pragma once

#include <vector>

#include "ops/pool/kernel.h"

namespace sase::pool {

// Merges each sequence's chunks into its first, and writes an M that is wanted in 16 bits.
void merge_chunks(const Kernel& kernel, const Call& call, const std::vector<Chunk>& chunks,
                  Index threads);

}  // namespace sase::pool
