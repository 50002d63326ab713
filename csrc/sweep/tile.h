// Tiles of real tokens, and moving them between the caller's tensors and scratch.
// Masked tokens are never read. A tile may span sequences, so short ones fill the lanes.
#pragma once

#include "products/products.h"

namespace sase {
namespace {

// The tokens [begin, end) of a tile, which belong to one piece.
struct Segment {
  const Piece* piece;
  Index begin, end;
  bool opens_piece;

  Index count() const { return end - begin; }
};

class Tile {
 public:
  Index first = 0, count = 0;  // in real tokens
  Index lanes = 0;             // count, rounded up to whole groups
  Index batch[kTile], position[kTile];

  Tile(const Call& call, const Task& task)
      : first(task.first), call_(call), piece_(task.pieces), last_(task.first + task.count) {}

  // Moves on to the task's next tokens, if it has any.
  bool advance() {
    first += count;
    count = least(kTile, last_ - first);
    lanes = round_up(count, kGroup);
    segments_ = 0;
    for (Index i = 0; i < count;) {
      if (taken_ == piece_->count) ++piece_, taken_ = 0;
      if (taken_ == 0) next_ = piece_->position;
      const Index end = least(count, i + piece_->count - taken_);
      segment_[segments_++] = {piece_, i, end, taken_ == 0};
      taken_ += end - i;
      const std::uint8_t* mask = call_.in.mask ? call_.in.mask + piece_->batch * call_.n : nullptr;
      for (; i < end; ++i) {
        while (mask && !mask[next_]) ++next_;
        batch[i] = piece_->batch;
        position[i] = next_++;
      }
    }
    return count > 0;
  }

  const Segment* begin() const { return segment_; }
  const Segment* end() const { return segment_ + segments_; }

  // Where token i is in a contiguous [batch, n] and in a contiguous [batch, r, n].
  Index row(Index i) const { return batch[i] * call_.n + position[i]; }
  Index score(Index hop, Index i) const {
    return (batch[i] * call_.r + hop) * call_.n + position[i];
  }

 private:
  const Call& call_;
  const Piece* piece_;
  const Index last_;
  Index taken_ = 0, next_ = 0, segments_ = 0;
  Segment segment_[kTile];
};

// The tile's tokens from a strided [batch, n, width], with zero rows up to tile.lanes.
inline void read_tokens(Matrix to, const Tile& tile, const Tokens& tensor, Dtype dtype,
                        Index width) {
  with_dtype(dtype, [&](auto type) {
    using Type = decltype(type);
    const auto token = [&](Index i) {
      return static_cast<const typename Type::Element*>(tensor.data) +
             tile.batch[i] * tensor.batch_stride + tile.position[i] * tensor.token_stride;
    };
    if (tensor.feature_stride == 1) {
      for (Index i = 0; i < tile.count; ++i) pack_row<Type>(to.from_row(i), token(i), width);
      return;
    }
    // In a channels-first view, neighbouring tokens share cache lines.
    for (Index j = 0; j < width; j += kLanes) {
      for (Index i = 0; i < tile.count; ++i) {
        const auto* from = token(i) + j * tensor.feature_stride;
        store(to.at(i, j), read_lanes<Type>(from, tensor.feature_stride, width - j));
      }
    }
  });
  for (Index j = 0; j < width; j += kLanes) {
    for (Index i = tile.count; i < tile.lanes; ++i) store(to.at(i, j), Vec{});
  }
}

// The tile's tokens into a contiguous [batch, n, width].
inline void write_tokens(void* tensor, Dtype dtype, Index width, const Tile& tile, Matrix from) {
  with_dtype(dtype, [&](auto type) {
    using Type = decltype(type);
    for (Index i = 0; i < tile.count; ++i) {
      auto* to = static_cast<typename Type::Element*>(tensor) + tile.row(i) * width;
      for (Index j = 0; j < width; j += kLanes) {
        write_lanes<Type>(to + j, load(from.at(i, j)), width - j);
      }
    }
  });
}

}  // namespace
}  // namespace sase
