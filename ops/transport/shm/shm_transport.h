#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "base/thread.h"
#include "ops/transport/shm/segment.h"

namespace roundel {

/// Moves bytes between the ranks of one host, in rounds. In a round, a rank fills its outbox in
/// shared memory, posts its sends, waits, and reads its peers' outboxes in place.
///
/// A sender and its receiver must list the same transfers, in the same order and round. Ranks that
/// exchange nothing in a round do not wait for each other, so process sets need no extra support.
///
/// Two ranks that exchange data only with each other swap outboxes after each round, so each rank
/// next writes the cache lines that it has just read. Writing the lines that the peer has just read
/// was measured to be six times slower when the two cores are on different dies.
///
/// One thread at a time uses the transport. Any thread may call `wake` and `interrupt`.
class ShmTransport : NonMovable {
 public:
  /// One send or receive: a non-empty range of the sender's outbox.
  struct Transfer {
    /// The rank at the other end.
    Rank peer = 0;
    /// The position of the bytes in the sender's outbox.
    std::size_t offset = 0;
    std::size_t size = 0;
    /// For a receive, `await` sets this to where the bytes can be read.
    const std::byte* data = nullptr;
  };

  struct Options {
    /// `rank` and `ranks` count only the ranks that share the memory.
    Rank rank = 0;
    Rank ranks = 1;
    Rank job_size = 1;
    /// 0 for the default.
    std::size_t staging_bytes = 0;
    /// How long a wait polls before it sleeps.
    Duration spin{};
  };

  /// `memory` comes from `shm::Segment::create` on one rank.
  ShmTransport(const File& memory, const Options& options);

  [[nodiscard]] const shm::Segment& segment() const { return segment_; }
  /// The outbox size, which is the same on all ranks of the host.
  [[nodiscard]] std::size_t capacity() const { return capacity_; }

  /// Ends the current round, if any, and returns the outbox of the next.
  std::byte* begin_round(const WaitCallback& on_wait);
  /// Starts the round's sends without waiting.
  void post(std::span<const Transfer> sends, std::span<const Transfer> receives);
  /// Waits for the posted `receives`. Their data and the outbox stay readable until the round ends.
  void await(std::span<Transfer> receives, const WaitCallback& on_wait);
  /// Gives the outbox to `partner`, which makes the same call, and returns the partner's. This rank
  /// may read and overwrite that, and swap it again. The round must have no other transfers.
  std::byte* swap_outboxes(Rank partner, const WaitCallback& on_wait);
  /// Lets peers reuse the outboxes that this rank has been reading.
  void end_round();

  /// Waits until `is_ready()`. Whoever makes that true must then ring this rank's doorbell.
  template <typename Predicate>
  void wait_until(Predicate is_ready, const WaitCallback& on_wait, Duration period = kWaitPeriod) {
    if (spin_until(spin_, is_ready)) return;
    while (true) {
      segment_.doorbell(rank_).sleep_unless([&] { return is_ready() || interrupted_; }, period);
      if (is_ready()) return;
      if (interrupted_) throw transfer_interrupted();
      on_wait();
    }
  }

  void wake() { segment_.doorbell(rank_).ring(); }
  /// Makes current and later calls throw instead of wait, until `rewind`.
  void interrupt();
  /// Discards all transfers. Every rank must call this before any rank begins another round.
  void rewind();

 private:
  /// The state of the exchange with one other rank. It is not in shared memory.
  struct Peer {
    std::uint64_t posted = 0;
    std::uint64_t received = 0;
    bool posted_this_round = false;
    /// The peer's outbox, while this rank is reading it.
    const std::byte* reading = nullptr;
  };

  /// A post that its reader must release before the outbox is filled again.
  struct PendingRead {
    Rank reader;
    std::uint64_t post;
  };

  struct Outbox {
    std::uint16_t number = 0;
    std::vector<PendingRead> pending_reads;
  };

  void reset_outboxes();
  void notify(Rank reader);
  const std::byte* receive(Rank writer, const WaitCallback& on_wait);
  Peer& peer(Rank rank) { return peers_[static_cast<std::size_t>(rank)]; }

  Rank rank_;
  Duration spin_;
  std::size_t capacity_;
  std::atomic<bool> interrupted_ = false;
  shm::Segment segment_;
  std::vector<Peer> peers_;
  std::array<Outbox, shm::kOutboxes> outboxes_;
  std::size_t current_outbox_ = 0;
  /// Whether the current round is exclusive, as `shm::Post` defines it.
  bool exclusive_ = false;
  /// The ranks whose outboxes this rank is reading.
  std::vector<Rank> reading_from_;
};

}  // namespace roundel
