#include "platform/memory.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

namespace sase {
namespace {

constexpr std::align_val_t kCacheLine{64};

#ifdef __SANITIZE_ADDRESS__
constexpr Index kKeptFloats = 0;  // a larger block from an earlier call would hide an overrun
#else
constexpr Index kKeptFloats = 16 << 20;
#endif

struct Free {
  void operator()(float* data) const { ::operator delete(data, kCacheLine); }
};

}  // namespace

struct Workspace::Block {
  std::unique_ptr<float, Free> data;
  Index floats = 0;
};

// In a shared library each mention of a thread_local is a call, so a workspace looks it up once.
std::vector<Workspace::Block>& Workspace::blocks_of_this_thread() {
  thread_local std::vector<Block> blocks;
  return blocks;
}

Workspace::Workspace() : blocks_(blocks_of_this_thread()) {}

Workspace::~Workspace() {
  Index kept = 0;
  for (Block& block : blocks_) {
    if (kept + block.floats > kKeptFloats) block = {};
    kept += block.floats;
  }
}

float* Workspace::take(Index floats) {
  if (taken_ == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[taken_++];
  if (block.floats < floats) {
    block = {};
    block.data.reset(static_cast<float*>(::operator new(floats * sizeof(float), kCacheLine)));
    block.floats = floats;
    prefer_huge_pages(block.data.get(), floats * sizeof(float));
  }
  return block.data.get();
}

void Workspace::release() { blocks_of_this_thread().clear(); }

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHuge = 2 << 20;
  if (!data || bytes < Index{2 * kHuge}) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (address + kHuge - 1) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(begin), (address + bytes) / kHuge * kHuge - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace sase
