#pragma once

#include <string>
#include <vector>

#include "base/environment.h"
#include "launcher/common/protocol.h"

// Limits Open MPI and NCCL to the network interfaces of this host's working routes. Left alone,
// both may choose an interface without a route, and hang. Whatever the user or the site has chosen
// is left as it is, also if the choice is in a configuration file.
namespace roundel::launcher {

struct MpiInterfaces {
  /// The variables for mpirun and its daemons.
  Environment::Values daemons;
  Environment::Values ranks;
  /// Whether mpirun's own arguments choose the daemons' interfaces, and so choose for every host.
  bool are_daemons_set_by_arguments = false;
};

MpiInterfaces mpi_interfaces(const Start& start, const Environment& environment);

/// Returns the variables for the ranks.
Environment::Values nccl_interfaces(const Start& start, const Environment& environment);

}  // namespace roundel::launcher
