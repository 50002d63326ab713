// The merge rule. With w_c the share of piece c in a hop's softmax sum:
// M = sum w_c M_c and G = sum (w_c w_c^T) G_c.
#pragma once

#include <vector>

#include "terms/kernel.h"

namespace sase {

// Merges each sequence's pieces into its first, in token order and in float64.
void merge_pieces(const Call& call, const std::vector<Piece>& pieces, Index threads);

}  // namespace sase
