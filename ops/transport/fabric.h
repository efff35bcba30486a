#pragma once

#include <memory>
#include <vector>

#include "ops/transport/transport.h"

namespace roundel {

namespace shm {
class Segment;
}

/// All the ways from this rank to the others.
struct Fabric {
  /// Where a rank stands among those that share memory with it.
  struct Seat {
    /// The lowest of those ranks.
    Rank host = 0;
    /// What their plane calls this one.
    Rank local_rank = 0;
  };

  /// One for each rank of the job.
  std::vector<Seat> seats;
  std::unique_ptr<Plane> memory;
  /// That plane's memory.
  const shm::Segment* segment = nullptr;
  /// Reaches every rank of the job. Null if `memory` does.
  std::unique_ptr<Plane> network;
  /// Whether sums between hosts must be added up in rank order, as they are on one.
  bool deterministic = false;

  /// See `Plane`.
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
