#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/time.h"
#include "controller/request_table.h"
#include "process_sets/topology.h"

// The errors and warnings about other ranks that the controller gives.
namespace roundel::errors {

Error died(const Topology& topology, Rank rank, std::string_view reason);
Error froze(const Topology& topology, Rank rank, Duration silence);
Error link_lost(const Topology& topology, Rank from, Rank peer, std::string_view symptom);
Error left(const Topology& topology, Rank rank);
Error left_group(const Topology& topology, Rank rank);
/// The error of a rank's own pending operations when it shuts down.
Error shut_down();

Error cancelled(const Topology& topology, const Entry& entry, Rank by, std::string_view reason);
Error stalled(const Topology& topology, const Entry& entry, Duration deadline);
/// "rank 1 (node1) has not called allreduce "a", allreduce "b""
std::string missing_calls(const Topology& topology, std::span<const Entry* const> entries);

}  // namespace roundel::errors
