#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <optional>

namespace roundel {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

/// How long to wait at most; nothing means without end.
using Timeout = std::optional<Duration>;

/// Nothing if `seconds` is too large to count in nanoseconds, which infinity is.
inline Timeout timeout_from_seconds(double seconds) {
  if (seconds > 1e9) return std::nullopt;
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

/// The longest that a waiting thread sleeps before it looks at its deadline and for Ctrl-C.
inline constexpr Duration kWaitPeriod = std::chrono::milliseconds(100);

/// Called about once a pulse period by a thread that has to wait.
using WaitCallback = std::function<void()>;

/// Asked about once a pulse period by a user's thread that has to wait. True means stop waiting.
using InterruptCheck = std::function<bool()>;

/// Counts the time for which this process has been running. Its owner reads it at least once a
/// `period`; a much longer gap means that the process was stopped, and does not count. So a job
/// that is suspended and resumed as a whole misses no deadline.
class Stopwatch {
 public:
  explicit Stopwatch(Duration period = kWaitPeriod) : max_gap_(3 * period) {}

  Duration elapsed() {
    const Clock::time_point now = Clock::now();
    elapsed_ += std::min(now - last_read_, max_gap_);
    last_read_ = now;
    return elapsed_;
  }

 private:
  Duration max_gap_;
  Clock::time_point last_read_ = Clock::now();
  Duration elapsed_{};
};

}  // namespace roundel
