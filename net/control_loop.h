#pragma once

#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "net/event_loop.h"
#include "net/frames.h"
#include "net/socket.h"

namespace roundel::net {

/// The control thread: it reads this rank's links and runs its timers. It never waits for a tensor
/// or an interpreter, so it answers however busy the program is.
///
/// Any thread may call `send` and `after`. Listeners and timers run on the control thread.
class ControlLoop : NonMovable {
 public:
  class Listener {
   public:
    /// May throw to have the link closed.
    virtual void on_message(Rank from, std::span<const std::byte> message) = 0;
    /// Nothing more will come from `peer`.
    virtual void on_closed(Rank peer, std::string_view reason) = 0;

   protected:
    Listener() = default;
    Listener(const Listener&) = default;
    Listener& operator=(const Listener&) = default;
    ~Listener() = default;
  };

  explicit ControlLoop(std::vector<Link> links);
  ~ControlLoop();

  /// Before `start`.
  void listen(Channel channel, Listener& listener) { listeners_.emplace(channel, &listener); }
  void start();
  /// Waits at most this long for what has been queued to be sent.
  void flush(Duration limit);
  /// Once it returns, no listener or timer runs any more.
  void stop();

  /// Writes from the calling thread, which saves a wake-up, and queues what does not fit. Messages
  /// to a peer that has gone are dropped.
  void send(Rank to, Channel channel, std::span<const std::byte> message);
  void after(Duration delay, EventLoop::Callback action) { loop_.after(delay, std::move(action)); }

  /// For the child of a fork, whose copies of the sockets would hide this rank's death. The object
  /// must not be used or destroyed afterwards.
  void close_after_fork() noexcept;

 private:
  class Peer;

  EventLoop loop_;
  std::map<Channel, Listener*> listeners_;
  std::map<Rank, std::unique_ptr<Peer>> peers_;
  std::thread thread_;
};

}  // namespace roundel::net
