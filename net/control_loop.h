#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <new>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "net/event_loop.h"
#include "net/fragments.h"
#include "net/frames.h"
#include "net/socket.h"

namespace roundel::net {

/// Runs the control thread, which reads this rank's control links and runs its timers. That thread
/// never waits for a tensor or the interpreter, so it responds however busy the program is.
///
/// Any thread may call `send`, `send_bulk`, `is_moving_bulk` and `after`. Listeners and timers run
/// on the control thread.
class ControlLoop : NonMovable {
 public:
  class Listener : NonMovable {
   public:
    /// If this throws, the link is reported as closed and is not read again.
    virtual void on_message(Rank from, std::span<const std::byte> message) = 0;
    /// Gets a message that came in fragments. A listener that may get a long one should keep the
    /// bytes for another thread, because even copying them would hold up the control thread.
    virtual void on_bulk_message(Rank from, wire::Bytes message) { on_message(from, message); }
    /// Gets the first few bytes of a bulk message for which this process had no memory.
    virtual void on_truncated_message(Rank /*from*/, std::span<const std::byte> /*start*/) {
      throw std::bad_alloc();
    }
    /// No further message will arrive from `peer`.
    virtual void on_closed(Rank peer, std::string_view reason) = 0;

   protected:
    ~Listener() = default;
  };

  explicit ControlLoop(std::vector<Link> links);
  ~ControlLoop();

  /// Must be called before `start`.
  void listen(Channel channel, Listener& listener) { listeners_.emplace(channel, &listener); }
  /// Likewise. If this process runs out of memory while it reads a link, `report` is called before
  /// the link is reported as closed, which would blame the peer.
  void on_own_failure(std::function<void(const Error&)> report) { report_ = std::move(report); }
  void start();
  /// Waits for the queued messages to be sent, for at most `limit` after the last fragment.
  void flush(Duration limit);
  /// No listener or timer runs after this returns.
  void stop();

  /// Writes from the calling thread, which saves a wake-up, and queues what does not fit. Messages
  /// to a peer that has gone are dropped.
  void send(Rank to, Channel channel, std::span<const std::byte> message);
  /// Like `send`, but never copies a long message, and lets later messages of `send` overtake it.
  /// Bulk messages keep their order, and overtake nothing.
  void send_bulk(Rank to, Channel channel, BulkMessage message);
  /// Whether this rank has sent or received a fragment within `period`.
  [[nodiscard]] bool is_moving_bulk(Duration period) const {
    return Clock::now() < last_fragment_at_.load() + period;
  }
  void after(Duration delay, EventLoop::Callback action) { loop_.after(delay, std::move(action)); }

  /// Closes the sockets in a forked child, where they would hide this rank's death from its peers.
  /// The object must not be used or destroyed afterwards.
  void close_after_fork() noexcept;

 private:
  class Peer;

  EventLoop loop_;
  std::map<Channel, Listener*> listeners_;
  std::function<void(const Error&)> report_ = [](const Error& /*error*/) {};
  std::map<Rank, std::unique_ptr<Peer>> peers_;
  std::atomic<Clock::time_point> last_fragment_at_ = Clock::time_point::min();
  std::thread thread_;
};

}  // namespace roundel::net
