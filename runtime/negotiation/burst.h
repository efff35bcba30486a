#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <utility>

#include "base/time.h"

namespace roundel {

/// Decides when to send a burst: asynchronous requests that are collected into one message, which
/// goes out when the caller waits or this timer expires. Not thread-safe.
///
/// A message and the wake-ups that it causes cost as much as submitting dozens of tensors, and
/// other threads would evict the requests from this core's cache. So sending early only pays if
/// there is computation or a long transfer to overlap.
class Burst {
 public:
  static constexpr Duration kPeriod = std::chrono::microseconds(500);

  void add(std::size_t bytes) {
    if (count_++ == 0) period_end_ = Clock::now() + kPeriod;
    ++recent_;
    bytes_ += bytes;
  }

  /// Returns the time until the next check, or 0 to send now. The burst gets another period while
  /// the application is doing nothing but submit small tensors.
  Duration time_left(Clock::time_point now) {
    const bool has_room = count_ < kMaxCount && bytes_ < kMaxBytes;
    if (now >= period_end_ && std::exchange(recent_, 0) >= kMinRecent && has_room) {
      period_end_ = now + kPeriod;
    }
    return std::max<Duration>(period_end_ - now, Duration());
  }

 private:
  static constexpr std::size_t kMinRecent = 32;
  static constexpr std::size_t kMaxCount = 2048;
  static constexpr std::size_t kMaxBytes = std::size_t{4} << 20;

  Clock::time_point period_end_;
  std::size_t count_ = 0;
  std::size_t recent_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace roundel
