#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/settings.h"
#include "controller/relay/groups.h"
#include "net/bootstrap/launch_info.h"
#include "net/socket.h"
#include "ops/transport/fabric.h"
#include "process_sets/registry.h"
#include "process_sets/topology.h"

namespace roundel {

namespace mpi {
class Library;
}

/// What a process carries from one init to the next.
struct ProcessState {
  std::uint32_t generation = 0;
  /// Handles are never reused, so that a stale one is an error.
  OperationId first_id{1};
  /// Once MPI has been loaded.
  mpi::Library* mpi = nullptr;
};

struct InitOptions {
  /// If not empty, the job is only these of the launcher's ranks, in this order.
  std::vector<Rank> members;
  /// The ranks of the sets that exist from the start.
  std::vector<std::vector<Rank>> process_sets;
  InterruptCheck interrupted;
};

/// All that an engine needs, agreed on by all ranks.
struct Job {
  net::LaunchInfo launch_info;
  /// How many inits this process has tried before.
  std::uint32_t generation = 0;
  Settings settings;
  Topology topology;
  SetRegistry sets;
  std::vector<RelayGroup> relay_groups;
  /// To the coordinator and within this rank's party; on rank 0, to all.
  std::vector<net::Link> links;
  Fabric fabric;
  /// How long a wait polls before it sleeps.
  Duration spin{};
  /// Whether MPI allows several threads, if it is in use.
  std::optional<bool> mpi_multithreaded;
};

/// Meets the other ranks, checks that their settings fit, and opens the data transports.
Job join_job(const Environment& environment, const InitOptions& options,
             ProcessState& process_state);

}  // namespace roundel
