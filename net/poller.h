#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/time.h"

namespace roundel::net {

/// Waits for sockets, up to a deadline. What it is to watch is said anew before each wait.
class Poller {
 public:
  /// `on_wait` may throw to give up.
  Poller(Timeout timeout, WaitCallback on_wait) : timeout_(timeout), on_wait_(std::move(on_wait)) {}

  void watch(int descriptor, short events) { sockets_.push_back({descriptor, events, 0}); }
  /// A file that is closed is never ready.
  void watch(const File& file, short events = POLLIN) { watch(file.get(), events); }
  void wake_within(Duration most) { most_ = std::clamp(most, Duration(), most_); }

  /// Returns false once the deadline has passed.
  bool wait() {
    std::vector<pollfd> sockets = std::exchange(sockets_, {});
    const auto most =
        std::chrono::ceil<std::chrono::milliseconds>(std::exchange(most_, kWaitPeriod));
    on_wait_();
    if (timeout_ && watch_.elapsed() >= *timeout_) return false;
    ::poll(sockets.data(), sockets.size(), static_cast<int>(most.count()));
    return true;
  }

 private:
  Timeout timeout_;
  WaitCallback on_wait_;
  Stopwatch watch_;
  std::vector<pollfd> sockets_;
  Duration most_ = kWaitPeriod;
};

/// For a wait that should leave it to one that knows more to run out first.
inline Timeout extended(Timeout timeout, Duration extra) {
  return timeout ? Timeout(*timeout + extra) : std::nullopt;
}

}  // namespace roundel::net
