#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "net/event_loop.h"

namespace roundel::tcp {

/// The traffic with one peer, on a nonblocking socket that it does not own. A round's parcels
/// travel as one frame in each direction.
///
/// An abort may come in the middle of a frame, and the connection has to outlive it. So frames are
/// always sent whole, and carry the number of rewinds, by which stale ones are skipped.
class Stream : NonMovable {
 public:
  Stream(net::EventLoop& loop, File socket, Timeout peer_timeout);
  /// Discards unread input first, because closing with it would drop the unsent output.
  ~Stream();

  /// Add to this round's frames, before its first `advance`.
  void send(std::span<std::byte> bytes);
  void receive(std::span<std::byte> into);

  /// Returns whether both frames are through.
  bool advance();
  /// Lets go of the round's memory, and disowns all frames so far.
  void rewind();
  /// Makes the event loop wake when `advance` can make progress.
  void watch() const;

  /// For how long the connection has been closed, or the peer's host overdue.
  [[nodiscard]] Duration time_lost() const;

 private:
  struct Header {
    std::uint32_t epoch;
    std::uint32_t size;
  };

  /// Pieces of memory that are used up from the front.
  class Pieces {
   public:
    void append(void* data, std::size_t size);
    void consume(std::size_t size);
    void clear() { pieces_.clear(); }
    [[nodiscard]] bool empty() const { return pieces_.empty(); }
    std::span<iovec> left() { return pieces_; }

   private:
    std::vector<iovec> pieces_;
  };

  [[nodiscard]] bool is_sending() const { return !outgoing_.empty(); }
  [[nodiscard]] bool is_receiving() const { return !incoming_.empty(); }
  [[nodiscard]] bool has_ended() const { return ended_at_.has_value(); }
  void write();
  void read();
  /// Returns how many bytes that was, which is 0 if the socket is not ready or has ended.
  std::size_t read_into(std::span<iovec> pieces, int flags = 0);
  std::size_t count(ssize_t result);

  net::WatchedFile socket_;
  Timeout peer_timeout_;
  std::uint32_t epoch_ = 0;
  std::optional<Clock::time_point> ended_at_;

  Header out_header_{};
  Pieces outgoing_;
  /// The rest of a frame that a rewind has cut short, which goes ahead of the next.
  std::vector<std::byte> debt_;

  Header in_header_{};
  std::size_t header_read_ = 0;
  Pieces incoming_;
};

}  // namespace roundel::tcp
