#include "ops/pool/driver/padding.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "platform/threads.h"

namespace sase::pool {
namespace {

// The compiler may not turn this into two reads.
Index read_once(const Index* from) { return *static_cast<const volatile Index*>(from); }

}  // namespace

Padding::Padding(Call& call, Workspace& workspace)
    : real(call.sequences), call_(call), packed_(call.in.cu_seqlens), spans_(call.sequences) {
  packed_ ? read_offsets() : read_rows(workspace);
  for (const RealTokens& sequence : real) tokens += sequence.count;
  call.in.lengths = call.in.cu_seqlens = nullptr;
  call.spans = spans_.data();
}

void Padding::read_offsets() {
  Index start = read_once(call_.in.cu_seqlens);
  for (Index b = 0; b < call_.sequences; ++b) {
    const Index end = read_once(call_.in.cu_seqlens + b + 1);
    if (start < 0 || start > end || end > call_.n) {
      throw std::invalid_argument("cu_seqlens must rise from 0 to the number of tokens");
    }
    real[b] = {start, end - start};
    // Tokens that an exported graph's offsets leave out are the nearest sequence's padding.
    spans_[b] = {0, b == 0 ? 0 : start, b + 1 == call_.sequences ? call_.n : end};
    start = end;
  }
}

void Padding::read_rows(Workspace& workspace) {
  const Index n = call_.n, bytes = call_.batch * n;
  if (call_.in.mask) {
    void* copy = workspace.take(bytes / sizeof(float) + 1);
    call_.in.mask = static_cast<std::uint8_t*>(std::memcpy(copy, call_.in.mask, bytes));
  }
  for (Index b = 0; b < call_.sequences; ++b) {
    spans_[b] = {b, 0, n};
    real[b] = {0, n};
    if (const std::uint8_t* mask = call_.in.mask) {
      real[b].count -= std::count(mask + b * n, mask + (b + 1) * n, 0);
    } else if (call_.in.lengths) {
      real[b].count = std::clamp<Index>(read_once(call_.in.lengths + b), 0, n);
    }
  }
}

void Padding::each_run(Index floats, Index threads,
                       const std::function<void(Index, Index, Index)>& body) const {
  const Index n = call_.n;
  if (tokens == call_.batch * n) return;
  if (packed_) {
    const Index first = real.empty() ? 0 : real.front().start;
    body(0, 0, first);
    body(0, first + tokens, n - first - tokens);
    return;
  }
  parallel_ranges(call_.batch * n, floats, threads, [&](Index begin, Index end) {
    for (Index batch = begin / n; batch * n < end; ++batch) {
      const Index first = std::max<Index>(begin - batch * n, 0),
                  stop = std::min(end - batch * n, n);
      if (!call_.in.mask) {
        const Index start = std::max(first, real[batch].count);
        if (start < stop) body(batch, start, stop - start);
        continue;
      }
      const std::uint8_t* mask = call_.in.mask + batch * n;
      for (Index i = first; (i = std::find(mask + i, mask + stop, 0) - mask) < stop;) {
        const Index start = i;
        while (i < stop && !mask[i]) ++i;
        body(batch, start, i - start);
      }
    }
  });
}

void Padding::fill_by_hop(float* tensor, float value, Index threads) const {
  const Index r = call_.r;
  each_run(r, threads, [&](Index batch, Index position, Index count) {
    for (Index row = batch * r; row < (batch + 1) * r; ++row) {
      std::fill_n(tensor + row * call_.n + position, count, value);
    }
  });
}

}  // namespace sase::pool
