#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/ids.h"
#include "base/time.h"

namespace roundel::simulation {

/// What one step costs the coordinator's rank, in both directions together.
struct Load {
  std::size_t messages = 0;
  std::size_t bytes = 0;
  /// Spent in the coordinator and its codec, and on the rank's own share of the votes.
  Duration time{};
};

struct Cluster {
  Rank hosts = 0;
  Rank ranks_per_host = 0;
  bool has_relays = false;
  bool has_votes = false;
};

/// Runs training steps with the real clients, relays and coordinator, on a network without delay.
/// In a step, all ranks sum float32 tensors with these numbers of elements, and send their requests
/// eight at a time. Returns the load of a step after the first. Throws if an operation is left
/// pending.
Load measure_steady_step(const Cluster& cluster, std::span<const std::int64_t> counts);

}  // namespace roundel::simulation
