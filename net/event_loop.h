#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "base/file.h"
#include "base/non_movable.h"
#include "base/time.h"

namespace roundel::net {

/// Waits for descriptors and timers, with Boost.Asio. One thread calls `run` or `wait`, and all
/// callbacks run on that thread. Any thread may call the other methods.
///
/// The control thread calls `run` and works in callbacks. The bootstrap, the TCP transport and the
/// launcher need no callbacks: they try all their nonblocking I/O, call `wait`, and try again.
class EventLoop : NonMovable {
 public:
  using Callback = std::function<void()>;

  EventLoop();
  ~EventLoop();

  /// Runs callbacks until `stop` is called.
  void run();
  void stop();
  /// Sleeps until an event occurs or `limit` has passed. It may also return early.
  void wait(Duration limit = kWaitPeriod);

  /// Without a callback, these only end a `wait`.
  void post(Callback callback = [] {});
  void after(Duration delay, Callback callback = [] {});

 private:
  friend class WatchedFile;
  struct State;
  std::unique_ptr<State> state_;
};

/// Owns a descriptor, makes it nonblocking, and registers it with an event loop, which must outlive
/// this object. Only the loop's thread may use it, except for `get`.
///
/// A watch fires once, as soon as the descriptor is ready, even if it was ready beforehand. The
/// owner renews the watch after each read or write, so a descriptor that nobody serves cannot keep
/// the loop awake. A new object is already watched for reading.
class WatchedFile {
 public:
  WatchedFile() = default;
  WatchedFile(EventLoop& loop, File file);

  [[nodiscard]] const File& file() const;
  [[nodiscard]] int get() const { return file().get(); }
  explicit operator bool() const { return state_ != nullptr; }

  /// Errors and hang-ups count as ready. Renewing a pending watch only replaces its callback.
  void watch_readable(EventLoop::Callback callback = {}) const;
  void watch_writable(EventLoop::Callback callback = {}) const;
  /// Ends the watches and returns the descriptor, which another loop may then take.
  File release();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Returns a descriptor that is readable whenever `descriptor` is writable. Watching it leaves
/// `descriptor` blocking, as other processes that share a standard stream expect.
File writability_of(int descriptor);

/// Waits on an event loop until a timeout, which excludes time for which the process was stopped.
class Waiter {
 public:
  /// `on_wait` runs before each sleep, and may throw to cancel the wait.
  Waiter(EventLoop& loop, Timeout timeout, WaitCallback on_wait = {})
      : loop_(&loop), timeout_(timeout), on_wait_(std::move(on_wait)) {}

  /// Sleeps for at most `kWaitPeriod`. Returns false, without sleeping, once the time is up.
  bool wait();

 private:
  EventLoop* loop_;
  Timeout timeout_;
  WaitCallback on_wait_;
  Stopwatch stopwatch_;
};

/// Lengthens a timeout, so that the peer with the more specific error times out first.
inline Timeout extended(Timeout timeout, Duration extra) {
  return timeout ? Timeout(*timeout + extra) : std::nullopt;
}

}  // namespace roundel::net
