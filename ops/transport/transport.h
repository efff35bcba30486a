#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <span>

#include "base/error.h"
#include "base/ids.h"
#include "base/non_movable.h"
#include "base/time.h"

namespace roundel {

/// Outboxes and their slots are aligned to this, so a slot boundary never splits an element.
inline constexpr std::size_t kCacheLine = 64;

/// Rounds a staging buffer's size down to whole cache lines, with at least two slots for each rank.
inline std::size_t fit_capacity(std::size_t wanted, Rank ranks) {
  return std::max(wanted / kCacheLine, 2 * static_cast<std::size_t>(ranks)) * kCacheLine;
}

/// One send or receive: a non-empty range of the sender's outbox.
struct Transfer {
  /// The rank at the other end.
  Rank peer = 0;
  /// The position of the bytes in the sender's outbox.
  std::size_t offset = 0;
  std::size_t size = 0;
  /// For a receive, the transport sets this to where the received bytes can be read.
  const std::byte* data = nullptr;
};

/// Moves bytes between ranks in rounds. In a round, a rank fills its outbox (a staging buffer),
/// posts its sends and receives, waits, and reads the received data. The collectives are written
/// once on this interface, so all transports give bit-identical results.
///
/// A sender and its receiver must list the same transfers, in the same order and round. Ranks that
/// exchange nothing in a round do not wait for each other, so process sets need no extra support.
///
/// One thread at a time uses a transport. Any thread may call `interrupt`.
class Transport : NonMovable {
 public:
  virtual ~Transport() = default;

  /// The outbox size, which is the same on all ranks. A round may receive up to twice this much.
  [[nodiscard]] std::size_t capacity() const { return capacity_; }

  /// Ends the current round, if any, and returns the outbox of the next.
  virtual std::byte* begin_round(const WaitCallback& on_wait) = 0;
  /// Starts the round's sends and receives without waiting.
  virtual void post(std::span<const Transfer> sends, std::span<Transfer> receives) = 0;
  /// Waits for the posted `receives`. Their data and the outbox stay readable until the round ends.
  virtual void await(std::span<Transfer> receives, const WaitCallback& on_wait) = 0;
  /// Lets peers reuse the outboxes that this rank has been reading. Only shared memory needs this.
  virtual void end_round() {}

  /// Makes current and later calls throw instead of wait, until `rewind`.
  virtual void interrupt() = 0;
  /// Discards all transfers. Every rank must call this before any rank begins another round.
  virtual void rewind() = 0;

 protected:
  /// The default outbox size on a network, large enough to amortize the cost of a message.
  static constexpr std::size_t kNetworkCapacity = std::size_t{1} << 20;

  /// The outbox has about `wanted` bytes, or `fallback` if `wanted` is 0.
  Transport(std::size_t wanted, std::size_t fallback, Rank ranks)
      : capacity_(fit_capacity(wanted != 0 ? wanted : fallback, ranks)) {}

  void set_interrupted(bool interrupted) { interrupted_ = interrupted; }
  [[nodiscard]] bool interrupted() const { return interrupted_; }
  void throw_if_interrupted() const {
    if (interrupted()) throw Error(ErrorCode::aborted, "the transfer was interrupted");
  }

 private:
  std::size_t capacity_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace roundel
