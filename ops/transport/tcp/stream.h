#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "net/event_loop.h"

namespace roundel::tcp {

/// The data connection to one peer. A round's transfers travel as one frame in each direction. Only
/// the thread that drives the transport uses it.
///
/// An abort may come in the middle of a frame, and the connection must survive it. Frames are
/// therefore always sent whole, and carry an epoch, the number of rewinds, so that the receiver can
/// skip stale ones.
class Stream : NonMovable {
 public:
  Stream(net::EventLoop& loop, File socket, Timeout peer_timeout);
  /// Discards unread input first, because closing with it would drop the unsent output.
  ~Stream();

  /// Both append to this round's frame, and must be called before the round's first `advance`.
  void send(std::span<std::byte> bytes);
  void receive(std::span<std::byte> into);

  /// Sends and receives without blocking. Returns whether both frames are complete.
  bool advance();
  /// Drops all references to the round's buffers, and starts a new epoch.
  void rewind();
  /// Makes the event loop wake when `advance` can make progress.
  void watch() const;

  /// How long the connection has been closed, or the peer's host has been silent past the timeout.
  [[nodiscard]] Duration time_lost() const;

 private:
  struct Header {
    std::uint32_t epoch;
    std::uint32_t size;
  };

  [[nodiscard]] bool is_sending() const { return !outgoing_.empty(); }
  [[nodiscard]] bool is_receiving() const { return !incoming_.empty(); }
  [[nodiscard]] bool has_ended() const { return ended_at_.has_value(); }
  void write();
  void read();
  /// Both return a byte count, which is 0 if the socket is not ready or has closed.
  std::size_t read_into(std::span<iovec> pieces, int flags = 0);
  std::size_t bytes_transferred(ssize_t result);

  net::WatchedFile socket_;
  Timeout peer_timeout_;
  std::uint32_t epoch_ = 0;
  std::optional<Clock::time_point> ended_at_;

  Header out_header_{};
  std::vector<iovec> outgoing_;
  /// The rest of a frame that a rewind interrupted. It is sent before the next frame.
  std::vector<std::byte> unsent_tail_;

  Header in_header_{};
  std::size_t header_read_ = 0;
  std::vector<iovec> incoming_;
};

}  // namespace roundel::tcp
