// Walking a task's real tokens, a tile at a time.
#pragma once

#include "ops/pool/driver/plan.h"

namespace sase::pool {

class TileIterator {
 public:
  TileIterator(const Call& call, const Task& task)
      : call_(call), task_(task), chunk_(task.chunks), token_(task.first) {}

  // Fills in all of a tile but its buffers. False once the task has no more tokens.
  bool next(Tile& tile);

 private:
  Index next_count() const;

  const Call& call_;
  const Task& task_;
  const Chunk* chunk_;
  Index token_;         // the next real token, numbered through the batch
  Index taken_ = 0;     // how many of this chunk's are in earlier tiles
  Index position_ = 0;  // where to look for it along n
};

}  // namespace sase::pool
