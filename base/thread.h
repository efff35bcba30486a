#pragma once

#include <functional>
#include <future>
#include <thread>

#include "base/time.h"

namespace roundel {

/// Starts a named thread with signals blocked, so that signals reach the application's threads.
std::thread start_thread(const char* name, std::function<void()> body);

/// Runs a call that may hang on a new thread. The call must own everything that it uses, and has
/// released it by the time that the future is ready.
std::future<void> run_detached(const char* name, std::function<void()> call);

/// Tells the processor that this thread is polling.
inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Polls `ready` for at most `budget`, and returns the last result. Waking a sleeping thread costs
/// tens of microseconds, so short waits spin. The loop yields between polls, because the thread
/// that it waits for may need this core.
template <typename Predicate>
bool spin_until(Duration budget, const Predicate& ready) {
  if (ready()) return true;
  // Spin briefly before the first yield: a peer on another core answers faster than a yield
  // returns.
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
