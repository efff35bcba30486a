#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/settings.h"
#include "base/thread_activity.h"
#include "controller/relay/groups.h"
#include "net/bootstrap/launch_info.h"
#include "net/socket.h"
#include "ops/collectives/fabric.h"
#include "process_sets/registry.h"
#include "process_sets/topology.h"

namespace roundel {

namespace mpi {
class Library;
}

/// The state that a process keeps from one init to the next.
struct ProcessState {
  std::uint32_t generation = 0;
  /// Operation ids are never reused, so that a stale handle is an error.
  OperationId first_id{1};
  /// Null until MPI has been loaded.
  mpi::Library* mpi = nullptr;
};

struct InitOptions {
  /// If not empty, the job consists of only these ranks of the launcher, in this order.
  std::vector<Rank> members;
  /// The ranks of each process set that exists from the start.
  std::vector<std::vector<Rank>> process_sets;
  InterruptCheck interrupted;
  DescribeThreads describe_threads;
};

/// The result of init: everything that an engine needs to run.
struct Job {
  net::LaunchInfo launch_info;
  /// How many inits this process has tried before.
  std::uint32_t generation = 0;
  Settings settings;
  Topology topology;
  SetRegistry sets;
  std::vector<RelayGroup> relay_groups;
  /// The control links to the coordinator and within this rank's relay group. Rank 0 links to all.
  std::vector<net::Link> links;
  Fabric fabric;
  /// How long a wait polls before it sleeps.
  Duration spin{};
  /// Whether MPI allows several threads, if it is in use.
  std::optional<bool> mpi_multithreaded;
};

/// Connects to the other ranks, checks that their settings agree, and opens the transports.
Job join_job(const Environment& environment, const InitOptions& options,
             ProcessState& process_state);

}  // namespace roundel
