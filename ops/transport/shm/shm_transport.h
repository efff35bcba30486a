#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "ops/transport/shm/segment.h"
#include "ops/transport/transport.h"

namespace roundel {

/// The transport within one host. Outboxes are in shared memory, and a parcel "arrives" by being
/// read where it lies.
///
/// Two ranks that deal only with each other trade outboxes after each round, so that each next
/// writes the cache lines that it has just read. Writing those that the peer has just read was
/// measured to be six times slower when the two cores are on different dies.
class ShmTransport final : public Transport {
 public:
  struct Options {
    /// Among those that share the memory.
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
  void post(std::span<const Parcel> sends, std::span<Parcel> receives) override;
  void await(std::span<Parcel> receives, const WaitCallback& on_wait) override;
  void end_round() override;
  void interrupt() override;
  void rewind() override;

 private:
  /// This rank's private tally for one other rank.
  struct Peer {
    std::uint64_t posted = 0;
    std::uint64_t received = 0;
    bool posted_this_round = false;
    /// The peer's outbox, while this rank is reading it.
    const std::byte* reading = nullptr;
  };

  /// A post that its reader must release before the outbox is filled again.
  struct Loan {
    Rank reader;
    std::uint64_t post;
  };

  struct Outbox {
    std::uint16_t number = 0;
    std::vector<Loan> loans;
  };

  void take_own_outboxes();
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
  std::size_t turn_ = 0;
  /// See `shm::Post`.
  bool exclusive_ = false;
  /// The ranks whose outboxes this rank is reading.
  std::vector<Rank> lenders_;
};

}  // namespace roundel
