#pragma once

#include <memory>
#include <vector>

#include "ops/transport/transport.h"

namespace roundel {

namespace shm {
class Segment;
}

/// A rank's position among the ranks that share memory with it.
struct RankLocation {
  /// Identifies the host by its lowest rank.
  Rank host = 0;
  /// The rank's number in the host's shared-memory transport.
  Rank local_rank = 0;
};

/// This rank's transports: shared memory within its host, and a network between hosts.
struct Fabric {
  /// Indexed by global rank.
  std::vector<RankLocation> locations;
  std::unique_ptr<Transport> memory;
  /// The shared memory of `memory`, which shared-memory negotiation also uses.
  const shm::Segment* segment = nullptr;
  /// Reaches every rank of the job. Null if `memory` already reaches them all.
  std::unique_ptr<Transport> network;
  /// "MPI" or "TCP", for messages.
  std::string_view network_name;
  /// Whether reductions across hosts must combine in rank order, as those within a host do.
  bool deterministic = false;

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
