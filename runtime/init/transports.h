#pragma once

#include "ops/transport/fabric.h"
#include "runtime/init/job.h"
#include "runtime/init/mpi_start.h"

namespace roundel {

/// A collective: opens the transports that the job's topology and settings require.
Fabric open_transports(net::Bootstrap& bootstrap, const Job& job, MpiStart& mpi);

}  // namespace roundel
