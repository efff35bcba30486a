#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "ops/transport/shm/segment.h"
#include "ops/transport/transport.h"

namespace roundel {

/// The transport within one host. Outboxes are in shared memory, and a receiver reads the sender's
/// outbox directly.
///
/// Two ranks that exchange data only with each other swap outboxes after each round, so each rank
/// next writes the cache lines that it has just read. Writing the lines that the peer has just read
/// was measured to be six times slower when the two cores are on different dies.
class ShmTransport final : public Transport {
 public:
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

  std::byte* begin_round(const WaitCallback& on_wait) override;
  void post(std::span<const Transfer> sends, std::span<Transfer> receives) override;
  void await(std::span<Transfer> receives, const WaitCallback& on_wait) override;
  void end_round() override;
  void interrupt() override;
  void rewind() override;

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
  void wait_for(const std::atomic<std::uint64_t>& counter, std::uint64_t value,
                const WaitCallback& on_wait);
  Peer& peer(Rank rank) { return peers_[static_cast<std::size_t>(rank)]; }

  Rank rank_;
  Duration spin_;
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
