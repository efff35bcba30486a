#pragma once

#include <cstddef>
#include <variant>
#include <vector>

#include "controller/messages.h"
#include "process_sets/topology.h"

// The way that messages take between the members and the coordinator.
//
// Every rank has a link to the coordinator. In a large job, the ranks of a host also have one to a
// relay among them, and what must keep its order goes that way. The relay says once what all of
// them ask for, and hears once what all are to run. It only ever delays a message, so members and
// coordinator need not know of it. Both ends keep what they have given to a relay until it has
// arrived, so they can go on without one that leaves or stops.
namespace roundel {

/// The ranks that share a relay, which is the first of them.
using RelayGroup = std::vector<Rank>;

/// A host's party is its ranks other than the coordinator's, if they are several. There are none in
/// a job of one host or fewer than `min_ranks`, where the extra hop costs more than it saves, or
/// if that is 0.
std::vector<RelayGroup> form_relay_groups(const Topology& topology, std::size_t min_ranks);

/// Empty if the rank is in none.
RelayGroup relay_group_of(Rank rank, const std::vector<RelayGroup>& relay_groups);

/// Whether it may overtake other messages. These do not wait for a relay, which may have stopped.
inline bool skips_relay(const RankMessage& message) {
  return std::holds_alternative<Heartbeat>(message) || std::holds_alternative<Halt>(message);
}
inline bool skips_relay(const CoordinatorMessage& message) {
  return std::holds_alternative<CoordinatorHeartbeat>(message) ||
         std::holds_alternative<Halt>(message);
}

}  // namespace roundel
