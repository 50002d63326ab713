// Which tokens are real. The caller's mask, lengths or offsets are read exactly once, here: another
// thread may change them during the call, and two readings that disagreed would overrun buffers.
#pragma once

#include <functional>
#include <vector>

#include "ops/pool/kernel.h"
#include "platform/memory.h"

namespace sase::pool {

// A sequence's real tokens: the first `count` from `start` on that the mask, if any, lets through.
struct RealTokens {
  Index start, count;
};

class Padding {
 public:
  std::vector<RealTokens> real;  // [B]
  Index tokens = 0;              // the sum of their counts

  // Points the call at a copy of the mask and at the spans, and takes its lengths and offsets away.
  Padding(Call& call, Workspace& workspace);
  Padding(const Padding&) = delete;

  // Calls body(batch, position, count) on each run of tokens that no sequence counts. The body
  // writes `floats` for each token, which decides whether threads are worth waking.
  void each_run(Index floats, Index threads,
                const std::function<void(Index, Index, Index)>& body) const;

  // Writes `value` to the padding of a tensor [batch, r, n].
  void fill_by_hop(float* tensor, float value, Index threads) const;

 private:
  void read_offsets();
  void read_rows(Workspace& workspace);

  Call& call_;
  const bool packed_;
  std::vector<Span> spans_;
};

}  // namespace sase::pool
