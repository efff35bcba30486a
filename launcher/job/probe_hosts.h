#pragma once

#include <string>
#include <vector>

#include "base/settings.h"
#include "launcher/common/processes.h"
#include "launcher/job/agent_pool.h"

namespace roundel::launcher {

/// A host whose agent is ready.
struct Station {
  std::size_t agent;
  Host host;
  Ready ready;
  Start start;
};

struct Plan {
  std::vector<Station> stations;
  /// What carries the data, in words.
  std::string transports;
};

/// Thrown when a signal ends the launcher before the job has started.
struct Interruption {
  int signal;
};

/// Whether it is worth asking the hosts for their MPI.
bool may_use_mpi(const Options& options, const Settings& settings);

/// Waits for all hosts to report, finds the routes between them, and works out what each is to
/// start. Throws, naming the hosts, if some cannot take part.
Plan probe_hosts(AgentPool& agents, Signals& signals, const Options& options,
                 const Settings& settings, const JobSpec& spec);

}  // namespace roundel::launcher
