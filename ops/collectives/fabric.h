#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "ops/transport/shm/shm_transport.h"
#include "ops/transport/transport.h"

namespace roundel {

/// A rank's position among the ranks that share memory with it.
struct RankLocation {
  /// Identifies the host by its lowest rank.
  Rank host = 0;
  /// The rank's number in the host's shared-memory transport.
  Rank local_rank = 0;
};

/// How the members of a group are spread over hosts. A member is an index in the group's ranks.
struct HostLayout {
  struct Position {
    std::size_t host;
    /// Among the members on that host.
    std::size_t index;
  };

  HostLayout() = default;
  HostLayout(std::span<const RankLocation> locations, std::span<const Rank> ranks, Rank own_rank);

  /// For each host, its members.
  std::vector<std::vector<std::size_t>> hosts;
  /// For each member.
  std::vector<Position> positions;
  /// The members on this rank's host, by their numbers in its shared-memory transport.
  std::vector<Rank> local_ranks;
  /// The fewest and the most members that a host has.
  std::size_t min_per_host = 0;
  std::size_t max_per_host = 0;
};

/// This rank's transports: shared memory within its host, and a network between hosts.
struct Fabric {
  /// Indexed by global rank.
  std::vector<RankLocation> locations;
  /// The layout of the global set, which is kept so that no call has to compute it.
  HostLayout global_layout;
  std::unique_ptr<ShmTransport> memory;
  /// Reaches every rank of the job. Null if `memory` already reaches them all.
  std::unique_ptr<Transport> network;
  /// Whether reductions across hosts must combine in rank order, as those within a host do.
  bool deterministic = false;

  void wake() const {
    memory->wake();
    if (network) network->wake();
  }
  void interrupt() const {
    memory->interrupt();
    if (network) network->interrupt();
  }
  void rewind() const {
    memory->rewind();
    if (network) network->rewind();
  }
};

}  // namespace roundel
