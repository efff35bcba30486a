#pragma once

#include <cstddef>
#include <variant>
#include <vector>

#include "controller/messages.h"
#include "process_sets/topology.h"

// Relays reduce the coordinator's traffic in large jobs from per rank to per host.
//
// Every rank has a link to the coordinator. In a large job, the ranks of a host also have a link to
// a relay among them, and send all ordered messages that way. The relay merges equal requests into
// one, and receives a batch once for the whole group. A relay only delays messages, so clients and
// the coordinator do not know of it. Both ends keep what they have sent through a relay until it is
// acknowledged, so they can bypass a relay that leaves or stops.
namespace roundel {

/// The ranks that share a relay, in order. The first is the relay.
using RelayGroup = std::vector<Rank>;

/// Forms a group of each host's ranks, without rank 0, if there are at least two. A job on one
/// host, or with fewer than `min_ranks` ranks, gets no groups, since the extra hop would cost more
/// than it saves. A `min_ranks` of 0 turns relays off.
std::vector<RelayGroup> form_relay_groups(const Topology& topology, std::size_t min_ranks);

/// Returns an empty group if the rank has no relay.
RelayGroup relay_group_of(Rank rank, const std::vector<RelayGroup>& relay_groups);

/// Heartbeats and halts go directly, since a relay may have stopped. They may overtake other
/// messages.
inline bool skips_relay(const RankMessage& message) {
  return std::holds_alternative<Heartbeat>(message) || std::holds_alternative<Halt>(message);
}
inline bool skips_relay(const CoordinatorMessage& message) {
  return std::holds_alternative<CoordinatorHeartbeat>(message) ||
         std::holds_alternative<Halt>(message);
}

}  // namespace roundel
