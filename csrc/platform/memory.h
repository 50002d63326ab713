// Scratch memory that outlives a call, so that small calls pay for no allocation or page fault.
#pragma once

#include <cstddef>
#include <vector>

#include "base/index.h"

namespace sase {

// Lends uninitialised, cache-aligned floats until it is destroyed. One per thread at a time.
class Workspace {
 public:
  Workspace();
  Workspace(const Workspace&) = delete;
  ~Workspace();

  float* take(Index floats);

  // Frees what the calling thread has kept, so that the profiler can count it.
  static void release();

 private:
  struct Block;
  static std::vector<Block>& blocks_of_this_thread();
  std::vector<Block>& blocks_;
  std::size_t taken_ = 0;
};

// For a large buffer that is about to be written for the first time: one fault per 2 MiB.
void prefer_huge_pages(void* data, Index bytes);

}  // namespace sase
