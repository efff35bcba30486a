#pragma once

#include <string>
#include <vector>

#include "base/settings.h"
#include "launcher/common/processes.h"
#include "launcher/job/agent_pool.h"
#include "process_sets/topology.h"

namespace roundel::launcher {

/// A host whose agent has answered, and the request that will start its ranks.
struct HostPlan {
  std::size_t agent;
  Host host;
  HostInfo info;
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

/// Whether the options allow MPI, so that the agents should look for it.
bool may_use_mpi(const Options& options, const Settings& settings);

/// Waits for every agent's `HostInfo`, finds the routes between the hosts, and plans what each host
/// starts. Throws, naming the hosts, if some cannot take part.
Plan probe_hosts(AgentPool& agents, Signals& signals, const Options& options,
                 const Settings& settings, const JobSpec& spec);

}  // namespace roundel::launcher
