#pragma once

#include <string>
#include <vector>

#include "launcher/job/worker_group.h"
#include "process_sets/topology.h"

namespace roundel::launcher {

/// A host whose agent has answered, and the request that will start its ranks.
struct HostPlan {
  std::size_t agent;
  Host host;
  HostInfo info;
  /// Rank 0's address as seen from this host.
  std::string rendezvous;
  Start start;
};

Topology topology_of(const std::vector<HostPlan>& plans);

struct Plan {
  std::vector<HostPlan> hosts;
  /// Describes the transports, for the user.
  std::string transports;
};

/// Thrown when a signal ends the launcher before the job has started.
struct Interruption {
  int signal;
};

/// Waits for every agent's `HostInfo`, finds the routes between the hosts, and plans what each host
/// starts. Throws, naming the hosts, if some cannot take part.
Plan probe_hosts(const JobContext& context, const JobSpec& spec);

}  // namespace roundel::launcher
