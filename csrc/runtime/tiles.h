// Walking a task's real tokens, a tile at a time.
#pragma once

#include "runtime/plan.h"

namespace sase {

class TileWalk {
 public:
  TileWalk(const Call& call, const Task& task)
      : call_(call), task_(task), piece_(task.pieces), token_(task.first) {}

  // Fills in all of a tile but its buffers. False once the task has no more tokens.
  bool next(Tile& tile);

 private:
  const Call& call_;
  const Task& task_;
  const Piece* piece_;
  Index token_;         // the next real token, numbered through the batch
  Index taken_ = 0;     // how many of this piece's are in earlier tiles
  Index position_ = 0;  // where to look for it along n
};

}  // namespace sase
