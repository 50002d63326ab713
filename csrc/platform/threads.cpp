#include "platform/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>
#include <vector>

#include "platform/openmp.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace sase {
namespace {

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

void spin() {
#ifdef __x86_64__
  _mm_pause();
#endif
}

struct alignas(128) Counter {  // on cache lines of its own
  std::atomic<Index> value{0};
};

// One team's rounds, as the thread of part `own` takes part in them. `begun` counts each part's
// rounds, and `done` those of all parts.
template <class Body>
void run_rounds(Index own, Index parts, Index rounds, Counter* begun, Counter& done, Body body) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kPatience{50};
  const auto take = [&](Index part, Index round) {
    Index expected = round;
    if (!begun[part].value.compare_exchange_strong(expected, round + 1)) return false;
    body(part, round);
    ++done.value;
    return true;
  };
  bool took_over = false;  // in the last round, so that the late thread is likely still away
  for (Index round; (round = done.value / parts) < rounds;) {
    take(own, round);
    const auto ended = [&] { return done.value >= (round + 1) * parts; };
    if (!took_over && !ended()) {
      for (const auto end = Clock::now() + kPatience; !ended() && Clock::now() < end;) spin();
    }
    took_over = false;
    for (Index part = 0; part < parts && !ended(); ++part) took_over |= take(part, round);
    while (!ended()) std::this_thread::yield();
  }
}

}  // namespace

void parallel_for(Index tasks, Threads threads, const std::function<void(Index, Index)>& body) {
  Team team{tasks, std::min(tasks, threads.working), body};
  if (team.workers <= 1) return team.work(0, 1);
  if (shares_torch_threads()) {
    // Always the whole pool: asking for fewer would make the runtime end the others.
    const auto work = [](void* data, Index thread, Index present) {
      static_cast<Team*>(data)->work(thread, present);
    };
    return openmp_parallel(threads.pool, work, &team);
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

void parallel_rounds(Index teams, Index parts, Index rounds, Threads threads,
                     const std::function<void(Index, Index, Index)>& body) {
  std::vector<Counter> begun(parts > 1 ? teams * parts : 0), done(parts > 1 ? teams : 0);
  parallel_for(teams * parts, threads, [&](Index task, Index) {
    const Index team = task / parts;
    if (parts > 1) {
      return run_rounds(task % parts, parts, rounds, &begun[team * parts], done[team],
                        [&](Index part, Index round) { body(team, part, round); });
    }
    for (Index round = 0; round < rounds; ++round) body(team, 0, round);
  });
}

}  // namespace sase
