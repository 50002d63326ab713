#include "runtime/tiles.h"

#include <algorithm>

namespace sase {

bool TileWalk::next(Tile& tile) {
  tile.first = token_;
  tile.count = std::min(kTile, task_.first + task_.count - token_);
  tile.lanes = round_up(tile.count, kGroup);
  tile.opens_task = token_ == task_.first;
  tile.segment_count = 0;
  token_ += tile.count;

  for (Index i = 0; i < tile.count;) {
    if (taken_ == piece_->count) ++piece_, taken_ = 0;
    if (taken_ == 0) position_ = piece_->position;
    const Index end = std::min(tile.count, i + piece_->count - taken_);
    tile.segments[tile.segment_count++] = {piece_, i, end, taken_ == 0};
    taken_ += end - i;
    const std::uint8_t* mask = call_.in.mask ? call_.in.mask + piece_->batch * call_.n : nullptr;
    for (; i < end; ++i) {
      while (mask && !mask[position_]) ++position_;
      tile.batch[i] = piece_->batch;
      tile.position[i] = position_++;
    }
  }
  for (Index first = 0; first < tile.count; first += kGroup) {
    const Index last = std::min(first + kGroup, tile.count) - 1;
    tile.unbroken[first / kGroup] = tile.batch[last] == tile.batch[first] &&
                                    tile.position[last] - tile.position[first] == last - first;
  }
  return tile.count > 0;
}

}  // namespace sase
