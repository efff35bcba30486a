#pragma once

#include <functional>
#include <thread>

#include "base/time.h"

namespace roundel {

/// Starts a named thread that takes no signals, so that they reach the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);

/// Runs a call that may never return on a thread of its own, and waits for it for at most `limit`.
/// It may outlive the wait, so it must own what it uses.
bool finishes_within(Duration limit, std::function<void()> call);

/// Tells the processor that this thread is polling.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Polls `ready` for at most `budget` and returns its last answer. A wake-up costs tens of
/// microseconds, so short waits are best spent awake. Between polls it yields, since the thread
/// that it waits for may need this very core.
template <typename Predicate>
bool spin_until(Duration budget, const Predicate& ready) {
  if (ready()) return true;
  // A partner on another core answers sooner than a yield returns.
  for (int poll = 0; poll < 64 && budget > Duration(); ++poll) {
    relax();
    if (ready()) return true;
  }
  const Clock::time_point end = Clock::now() + budget;
  while (Clock::now() < end) {
    std::this_thread::yield();
    if (ready()) return true;
  }
  return false;
}

}  // namespace roundel
