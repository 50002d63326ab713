#include "platform/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace sase {
namespace {

// The OpenMP runtime that torch has loaded. Linking one could load a second, whose threads would
// fight torch's spinning ones, and which crashes on macOS.
struct OpenMP {
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  Parallel parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  int (*thread_number)() = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
  int (*team_size)() = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_num_threads"));
} openmp;

// A forked child inherits the runtime's pool but not its threads, and would wait for them forever.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { openmp.parallel = nullptr; });

// Peaked attention makes denormal products, which cost x86 cores a hundred cycles each.
struct FlushDenormals {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

struct Team {
  const Index tasks, workers;
  const std::function<void(Index, Index)>& body;
  std::atomic<Index> next{workers};

  // `present` threads came, which may be fewer than were asked for.
  void work(Index worker, Index present) noexcept {
    if (worker >= workers) return;
    [[maybe_unused]] const FlushDenormals flush{};
    body(worker, worker);
    for (Index absent = present; worker == 0 && absent < workers; ++absent) body(absent, worker);
    for (Index task; (task = next++) < tasks;) body(task, worker);
  }
};

}  // namespace

bool shares_torch_threads() { return openmp.parallel && openmp.thread_number && openmp.team_size; }

void parallel_for(Index tasks, Threads threads, const std::function<void(Index, Index)>& body) {
  Team team{tasks, std::min(tasks, threads.working), body};
  if (team.workers <= 1) return team.work(0, 1);
  if (shares_torch_threads()) {
    // Always the whole pool: asking for fewer would make the runtime end the others.
    const auto work = [](void* data) {
      static_cast<Team*>(data)->work(openmp.thread_number(), openmp.team_size());
    };
    return openmp.parallel(work, &team, static_cast<unsigned>(threads.pool), 0);
  }
  std::vector<std::thread> others;
  others.reserve(team.workers);
  try {
    for (Index i = 1; i < team.workers; ++i)
      others.emplace_back([&team, i] { team.work(i, team.workers); });
  } catch (const std::system_error&) {
    // The threads that did start take all the tasks.
  }
  team.work(0, others.size() + 1);
  for (std::thread& thread : others) thread.join();
}

}  // namespace sase
