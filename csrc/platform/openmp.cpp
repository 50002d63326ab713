#include "platform/openmp.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#endif

#ifdef __APPLE__
#include <mach-o/dyld.h>

#include <cstring>
#endif

namespace sase {
namespace {

#ifdef _WIN32

// The function that torch's own calls of this name reach, or null.
void* address_of(const char* name) {
  const HMODULE runtime = GetModuleHandleW(L"libiomp5md.dll");
  return runtime ? reinterpret_cast<void*>(GetProcAddress(runtime, name)) : nullptr;
}

#else

// A loaded library's handle searches what that library links. Only on x86-64 Linux does torch load
// its runtime globally.
void* address_through(const char* library, const char* name) {
  void* const handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle ? dlsym(handle, name) : nullptr;
}

void* address_of(const char* name) {
#ifdef __APPLE__  // where a global symbol may be another package's, and never binds torch's calls
  for (std::uint32_t i = 0; const char* path = _dyld_get_image_name(i); ++i) {
    if (std::strstr(path, "/libtorch_cpu.dylib")) return address_through(path, name);
  }
  return nullptr;
#else             // where one does, as with LD_PRELOAD
  void* const global = dlsym(RTLD_DEFAULT, name);
  return global ? global : address_through("libtorch_cpu.so", name);
#endif
}

#endif

template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(address_of(name));
}

const auto thread_number = find<int()>("omp_get_thread_num");
const auto team_size = find<int()>("omp_get_num_threads");

struct Region {
  RegionBody body;
  void* data;
};

void enter(void* region) {
  const auto [body, data] = *static_cast<Region*>(region);
  body(data, thread_number(), team_size());
}

#ifdef _WIN32

// Intel's runtime lacks GCC's entry point here. These are what Clang compiles a region to.
const struct Location {
  std::int32_t reserved = 0, flags = 2, more_reserved[2] = {};
  const char* source = ";unknown;unknown;0;0;;";
} here;
using Microtask = void(std::int32_t*, std::int32_t*, void*);
const auto global_thread = find<std::int32_t(const Location*)>("__kmpc_global_thread_num");
const auto push_num_threads =
    find<void(const Location*, std::int32_t, std::int32_t)>("__kmpc_push_num_threads");
const auto fork_call =
    find<void(const Location*, std::int32_t, Microtask*, ...)>("__kmpc_fork_call");

bool can_start() { return global_thread && push_num_threads && fork_call; }

void start(int threads, Region* region) {
  push_num_threads(&here, global_thread(&here), threads);
  fork_call(&here, 1, [](std::int32_t*, std::int32_t*, void* data) { enter(data); }, region);
}

#else

auto parallel =
    find<void(void (*)(void*), void*, unsigned threads, unsigned flags)>("GOMP_parallel");

// A forked child inherits the runtime's pool but not its threads, and would wait for them forever.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { parallel = nullptr; });

bool can_start() { return parallel; }

void start(int threads, Region* region) { parallel(enter, region, threads, 0); }

#endif

}  // namespace

bool shares_torch_threads() { return can_start() && thread_number && team_size; }

void openmp_parallel(Index threads, RegionBody body, void* data) {
  Region region = {body, data};
  start(static_cast<int>(threads), &region);
}

}  // namespace sase
