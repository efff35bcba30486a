#pragma once

#include "ops/collectives/fabric.h"
#include "runtime/init/job.h"
#include "runtime/init/mpi_start.h"

namespace roundel {

/// A collective: opens the transports that the job's topology and settings require.
Fabric open_transports(net::Bootstrap& bootstrap, const Job& job, MpiStart& mpi);

/// Whether this installation has the Open MPI plugin.
bool has_mpi_plugin();

/// The version of NCCL that this installation's CUDA plugin was built with, or 0 if it has none.
int nccl_plugin_version();

}  // namespace roundel
