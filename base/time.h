#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <optional>

namespace roundel {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

/// The longest time to wait. An empty value means no limit.
using Timeout = std::optional<Duration>;

/// Returns no limit if `seconds` is infinite, or too large to count in nanoseconds.
inline Timeout timeout_from_seconds(double seconds) {
  if (seconds > 1e9) return std::nullopt;
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

/// A waiting thread wakes at least this often, to check its deadline and for Ctrl-C.
inline constexpr Duration kWaitPeriod = std::chrono::milliseconds(100);

/// A blocked thread calls this about once every `kWaitPeriod`. It may throw to end the wait.
using WaitCallback = std::function<void()>;

/// A blocked application thread calls this about once every `kWaitPeriod`. True ends the wait.
using InterruptCheck = std::function<bool()>;

/// Measures the time for which this process has been running. The owner must read it at least once
/// every `period`. A much longer gap means that the process was stopped, and is not counted, so
/// suspending and resuming a whole job triggers no timeout.
class Stopwatch {
 public:
  explicit Stopwatch(Duration period = kWaitPeriod) : max_gap_(3 * period) {}

  Duration elapsed() {
    const Clock::time_point now = Clock::now();
    last_gap_ = now - last_read_;
    elapsed_ += std::min(last_gap_, max_gap_);
    last_read_ = now;
    return elapsed_;
  }
  /// The real time between the last two reads.
  [[nodiscard]] Duration last_gap() const { return last_gap_; }

 private:
  Duration max_gap_;
  Duration last_gap_{};
  Clock::time_point last_read_ = Clock::now();
  Duration elapsed_{};
};

}  // namespace roundel
