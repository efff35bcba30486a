#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/limits.h"
#include "ops/collectives/messages.h"
#include "ops/collectives/schedule.h"
#include "ops/work.h"

namespace roundel {

/// Stands for a request in a vote.
using Digest = std::uint64_t;

/// Exchanges the ballots of the votes that controller/vote_terms.h describes. The ranks of a host
/// meet in shared memory. The first rank of each host, its leader, then merges their ballots with
/// those of the other hosts, by recursive doubling.
///
/// A small operation's data travels with its ballot, so one exchange both agrees on it and runs it.
///
/// Only the thread that runs batches may use this. A vote throws if a transport does.
class BallotExchange : NonMovable {
 public:
  struct Result {
    /// The number of digests with which every rank's ballot begins. 0 if the vote was given up.
    std::size_t agreed = 0;
    /// Whether the call's data came with the ballots, and its outputs are written.
    bool is_done = false;
  };

  /// `world` is the global set. Whoever changes `advice` must then wake the fabric.
  BallotExchange(const Fabric& fabric, const ProcessSet& world, Rank rank,
                 const std::atomic<VoteAdvice>& advice);

  /// If `call` is not null, it is the only request. Its tensors are written only if all ranks
  /// agree.
  Result vote(VoteId id, std::span<const Digest> digests, Work* call, const WaitCallback& on_wait);

  /// When a rank cast its ballot. Valid after a vote that agreed, in a job on one host.
  [[nodiscard]] Clock::time_point arrival_of(Rank rank) const { return ballot_of(rank).arrival; }

 private:
  /// Only the first `size()` bytes are ever touched or sent.
  struct Ballot {
    VoteId id;
    Clock::time_point arrival;
    std::uint32_t data_bytes;
    std::uint16_t digests;
    bool has_data;
    /// The digests. A ballot with data has only one, and the data follows it.
    std::array<Digest, std::max(limits::kBallotRequests, 1 + kMaxOneRailBytes / sizeof(Digest))>
        body;

    [[nodiscard]] std::size_t size() const;
    [[nodiscard]] std::span<const std::byte> bytes() const;
    [[nodiscard]] const std::byte* data() const;
    [[nodiscard]] std::byte* data();
    /// Narrows `result` to what `other` has in common with this ballot.
    void compare(const Ballot& other, Result& result) const;
    void narrow_to(Result result);
  };

  /// How the data of two or more ballots is combined.
  struct Payload {
    DType dtype = DType::uint8;
    Reduction reduction;
    std::size_t bytes = 0;
  };

  [[nodiscard]] Ballot& ballot_of(Rank local_rank) const;
  [[nodiscard]] std::optional<Payload> payload_of(const Descriptor& call) const;
  [[nodiscard]] bool is_small(std::size_t bytes) const;
  void fill_ballot(std::span<const Digest> digests, const Work* call);

  // The host's ranks count their ballots in one atomic word.
  void add_to_count();
  /// Returns false if the vote ends without reaching this count.
  bool await_count(Rank count);
  /// Ends the vote if a ballot of this host is still missing. No rank can then finish it.
  void withdraw();
  void wake_host() const;

  /// Compares the ballots of this host. If all have data, reduces that into `into`.
  Result merge_on_host(const Reduction& reduction, std::byte* into);
  /// Replaces the leader's ballot by the result. Returns false if the vote is given up.
  bool merge_between_hosts();
  /// Returns null if the vote is given up.
  const Ballot* receive(Messages& messages, std::size_t host) const;
  void reduce(const Reduction& reduction, std::byte* into) const;

  const Fabric& fabric_;
  const std::atomic<VoteAdvice>& advice_;
  std::function<bool()> gives_up_ = [this] { return advice_ == VoteAdvice::give_up; };
  Rank local_rank_;
  Rank local_size_;
  WaitCallback on_wait_;
  CollectiveContext context_;
  Schedule schedule_;

  // The current vote.
  VoteId id_;
  std::optional<Payload> payload_;
  std::vector<const std::byte*> sources_;
};

}  // namespace roundel
