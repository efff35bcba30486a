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

/// Outboxes are aligned to this, and divided at multiples of it, which never split an element.
inline constexpr std::size_t kCacheLine = 64;

/// Bytes on their way from one rank's outbox to another rank. Never empty.
struct Parcel {
  /// The rank at the other end.
  Rank peer = 0;
  /// Where the bytes are in the sender's outbox.
  std::size_t offset = 0;
  std::size_t size = 0;
  /// Where the receiver can read them, once they have arrived.
  const std::byte* data = nullptr;
};

/// Moves bytes between ranks, in rounds: fill the outbox, post, await, read what arrived. The
/// collectives are written once on top of that, so all transports give the same results, bit for
/// bit.
///
/// Both ends of a pair name the same parcels, in the same order and round. Pairs with nothing to
/// exchange in a round do not wait for each other, which is all that process sets need.
///
/// One thread at a time uses a transport. Any thread may call `interrupt`.
class Transport : NonMovable {
 public:
  virtual ~Transport() = default;

  /// The size of an outbox, which is the same on all ranks. At most twice that arrives in a round.
  [[nodiscard]] std::size_t capacity() const { return capacity_; }

  /// Ends the current round, if any, and returns the outbox of the next.
  virtual std::byte* begin_round(const WaitCallback& on_wait) = 0;
  /// Sets the round's parcels on their way, and does not wait.
  virtual void post(std::span<const Parcel> sends, std::span<Parcel> receives) = 0;
  /// Returns once the same `receives` have arrived. They and the outbox stay readable for the
  /// round.
  virtual void await(std::span<Parcel> receives, const WaitCallback& on_wait) = 0;
  virtual void end_round() = 0;

  /// Makes current and later calls throw instead of wait, until `rewind`.
  virtual void interrupt() = 0;
  /// Forgets all traffic. Every rank does so before any rank begins another round.
  virtual void rewind() = 0;

 protected:
  /// A message must be this large for its fixed costs not to matter.
  static constexpr std::size_t kNetworkCapacity = std::size_t{1} << 20;

  explicit Transport(std::size_t capacity) : capacity_(capacity) {}

  /// `wanted` bytes, or as many as give each rank of the job two cache lines.
  static std::size_t fit_capacity(std::size_t wanted, Rank ranks) {
    return std::max(wanted / kCacheLine, 2 * static_cast<std::size_t>(ranks)) * kCacheLine;
  }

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
