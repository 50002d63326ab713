// Runs one kernel call that arrives on stdin, so that the test suite can drive a build which
// Python cannot load: another architecture under an emulator, or another vector width.
// In: backward, threads, the sizes, then each buffer as (bytes, offset, contents). Out: contents.
#include <cstdio>
#include <cstdlib>

#include "isa/list.h"
#include "runtime/driver.h"

using sase::Index;

static void read_bytes(void* to, std::size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(2);
}

static Index read_number() {
  Index number;
  read_bytes(&number, sizeof number);
  return number;
}

int main() {
  const Index backward = read_number(), threads = read_number();
  std::vector<Index> sizes(sizeof(sase::Sizes) / sizeof(Index));
  for (Index& size : sizes) size = read_number();

  std::vector<std::vector<char>> buffers(sizeof(sase::Buffers) / sizeof(void*));
  std::vector<std::uintptr_t> addresses;
  for (auto& buffer : buffers) {
    buffer.resize(read_number());
    const Index offset = read_number();
    if (!buffer.empty()) read_bytes(buffer.data(), buffer.size());
    addresses.push_back(buffer.empty() ? 0 : reinterpret_cast<std::uintptr_t>(&buffer[offset]));
  }

  const auto pass = backward ? sase::backward : sase::forward;
  pass(sase::isa::generic, sase::make_call(sizes, addresses), threads);
  for (const auto& buffer : buffers) {
    if (!buffer.empty()) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
  }
}
