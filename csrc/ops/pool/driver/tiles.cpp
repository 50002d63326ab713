#include "ops/pool/driver/tiles.h"

#include <algorithm>

namespace sase::pool {

Index TileIterator::next_count() const {
  const Index left = task_.first + task_.count - token_;
  if (left <= kTile) return left;
  Index whole = -taken_;  // the tokens up to the last end of a chunk
  for (const Chunk* chunk = chunk_; whole + chunk->count <= kTile; ++chunk) whole += chunk->count;
  return whole >= kTile - task_.tile_slack ? whole : kTile;
}

bool TileIterator::next(Tile& tile) {
  tile.first = token_;
  tile.count = next_count();
  tile.lanes = round_up(tile.count, kGroup);
  tile.opens_task = token_ == task_.first;
  tile.segment_count = 0;
  token_ += tile.count;

  for (Index i = 0; i < tile.count;) {
    if (taken_ == chunk_->count) ++chunk_, taken_ = 0;
    if (taken_ == 0) position_ = chunk_->position;
    const Index end = std::min(tile.count, i + chunk_->count - taken_);
    tile.segments[tile.segment_count++] = {chunk_, i, end, taken_ == 0,
                                           taken_ + end - i == chunk_->count};
    taken_ += end - i;
    const std::uint8_t* mask = call_.in.mask ? call_.in.mask + chunk_->batch * call_.n : nullptr;
    for (; i < end; ++i) {
      while (mask && !mask[position_]) ++position_;
      tile.batch[i] = chunk_->batch;
      tile.position[i] = position_++;
    }
  }
  for (Index first = 0; first < tile.count; first += kGroup) {
    const Index last = std::min(first + kGroup, tile.count) - 1;
    tile.contiguous[first / kGroup] = tile.batch[last] == tile.batch[first] &&
                                      tile.position[last] - tile.position[first] == last - first;
  }
  return tile.count > 0;
}

}  // namespace sase::pool
