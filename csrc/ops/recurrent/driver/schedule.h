// Ranking the sequences by length, and the padding that the steps then never reach.
#pragma once

#include <vector>

#include "ops/recurrent/kernel.h"

namespace sase::recurrent {

// Owns a Schedule's arrays. It reads each length once, so no other thread can change one midway.
class Ranking {
 public:
  explicit Ranking(const Call& call);

  Schedule schedule() const;

 private:
  std::vector<Index> sequences_, lengths_, offsets_;
};

// For a dense tensor [n, B, width] that the steps are about to write: its padding becomes zeros.
void prepare_to_write(const Call& call, const Tokens& tensor, Dtype dtype, Index width,
                      Index threads);

}  // namespace sase::recurrent
