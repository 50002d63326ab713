#include "ops/recurrent/driver/schedule.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/check.h"
#include "platform/memory.h"
#include "platform/threads.h"

namespace sase::recurrent {

Ranking::Ranking(const Call& call) : sequences_(call.sequences), lengths_(call.sequences, call.n) {
  std::iota(sequences_.begin(), sequences_.end(), 0);
  if (const Index* sizes = call.in.batch_sizes) {
    for (Index t = 0, before = call.sequences; t < call.n; before = sizes[t++]) {
      SASE_CHECK(0 < sizes[t] && sizes[t] <= before);
      std::fill(lengths_.begin() + sizes[t], lengths_.begin() + before, t);
    }
  } else if (call.in.lengths) {
    std::vector<Index> given(call.in.lengths, call.in.lengths + call.sequences);
    for (Index& length : given) length = std::clamp<Index>(length, 0, call.n);
    std::stable_sort(sequences_.begin(), sequences_.end(),
                     [&](Index a, Index b) { return given[a] > given[b]; });
    for (Index rank = 0; rank < call.sequences; ++rank) lengths_[rank] = given[sequences_[rank]];
  }

  offsets_.resize((lengths_.empty() ? 0 : lengths_[0]) + 1);
  for (std::size_t step = 0, count = lengths_.size(); step + 1 < offsets_.size(); ++step) {
    while (lengths_[count - 1] <= Index(step)) --count;
    offsets_[step + 1] = offsets_[step] + count;
  }
}

Schedule Ranking::schedule() const {
  return {Index(offsets_.size()) - 1, sequences_.data(), lengths_.data(), offsets_.data()};
}

void prepare_to_write(const Call& call, const Tokens& tensor, Dtype dtype, Index width,
                      Index threads) {
  const Schedule& schedule = call.schedule;
  const Index real = real_tokens(schedule), bytes = width * element_bytes(dtype);
  const Index all = call.in.batch_sizes ? real : call.sequences * call.n;
  prefer_huge_pages(const_cast<void*>(tensor.data), all * bytes);
  if (all == real) return;
  const Index first = schedule.lengths[call.sequences - 1], steps = call.n - first;
  parallel_ranges(steps, (all - real) * width / steps, threads, [&](Index begin, Index end) {
    for (Index t = first + begin; t < first + end; ++t) {
      for (Index rank = t < schedule.steps ? running(schedule, t) : 0; rank < call.sequences;
           ++rank) {
        std::memset(token_at(tensor, dtype, schedule.sequences[rank], t).data, 0, bytes);
      }
    }
  });
}

}  // namespace sase::recurrent
