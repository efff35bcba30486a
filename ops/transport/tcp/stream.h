#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "net/event_loop.h"
#include "ops/transport/transport.h"

namespace roundel::tcp {

/// The data connection to one peer. Each transfer is one frame, which the kernel copies straight
/// from and into the transfer's memory. Only the thread that drives the transport uses it.
///
/// A transfer may be abandoned in the middle of its frame, and the connection must survive that. So
/// a frame that has begun is always sent whole, and the receiver skips those that nobody wants: the
/// frames of an earlier epoch, and ballots that come before the data that it is waiting for.
class Stream : NonMovable {
 public:
  Stream() = default;
  /// Discards unread input first, because closing with it would drop the unsent output.
  ~Stream();

  /// Transfers may be queued before this, and wait for it. The kernel probes an idle connection
  /// several times within `silence_limit`.
  void attach(net::EventLoop& loop, File socket, Timeout silence_limit);
  [[nodiscard]] bool is_attached() const { return static_cast<bool>(socket_); }

  void send(Transfer& transfer) { sends_.push_back(&transfer); }
  void receive(Transfer& transfer) { receives_.push_back(&transfer); }
  [[nodiscard]] bool is_idle() const { return sends_.empty() && receives_.empty(); }

  /// Both work without blocking, and mark the transfers that they finish as done.
  void write(std::uint32_t epoch);
  void read(std::uint32_t epoch);
  /// Drops all references to the queued transfers and their memory.
  void abandon();
  /// Makes the event loop wake when `write` or `read` can make progress.
  void watch() const;

  /// How long ago the connection closed, if it has.
  [[nodiscard]] std::optional<Duration> time_closed() const;
  /// How long the peer's kernel has left data or probes unanswered. It answers even while the peer
  /// is stopped or busy.
  [[nodiscard]] Duration silence() const;

 private:
  struct Header {
    std::uint32_t epoch;
    std::uint32_t tag;
    std::uint64_t size;
  };

  void begin_sending(const Transfer& transfer, std::uint32_t epoch);
  /// Reads a header and decides where its frame goes. Returns false if it has not arrived yet.
  bool begin_receiving(std::uint32_t epoch);
  /// Returns how many bytes of the current frame it has stored or skipped.
  std::size_t read_payload();
  /// Both return a byte count, which is 0 if the socket is not ready or has closed.
  std::size_t read_into(std::span<iovec> pieces, int flags = 0);
  std::size_t bytes_transferred(ssize_t result);

  net::WatchedFile socket_;
  std::optional<Clock::time_point> closed_at_;

  std::deque<Transfer*> sends_;
  Header out_header_{};
  /// What is left to write for the first send. Empty if that has not begun.
  std::vector<iovec> outgoing_;
  /// The rest of an abandoned frame, which goes out before the next frame.
  std::vector<std::byte> unsent_tail_;

  std::deque<Transfer*> receives_;
  /// A header is read along with what follows it, so that a small message takes one system call.
  std::array<std::byte, 2048> read_ahead_{};
  std::span<std::byte> unread_;
  std::size_t frame_bytes_left_ = 0;
  /// Where the rest of the current frame goes. Empty if the frame is being skipped.
  std::vector<iovec> incoming_;
};

}  // namespace roundel::tcp
