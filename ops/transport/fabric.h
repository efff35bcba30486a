#pragma once

#include <memory>
#include <vector>

#include "ops/transport/transport.h"

namespace roundel {

namespace shm {
class Segment;
}

/// Where a rank stands among those that share memory with it.
struct RankLocation {
  /// The lowest of those ranks.
  Rank host = 0;
  /// What their transport calls this one.
  Rank local_rank = 0;
};

/// All the ways from this rank to the others.
struct Fabric {
  /// One for each rank of the job.
  std::vector<RankLocation> locations;
  std::unique_ptr<Transport> memory;
  /// That transport's memory.
  const shm::Segment* segment = nullptr;
  /// Reaches every rank of the job. Null if `memory` does.
  std::unique_ptr<Transport> network;
  /// Whether sums between hosts must be added up in rank order, as they are on one.
  bool deterministic = false;

  /// See `Transport`.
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
