#pragma once

#include "ops/transport/fabric.h"
#include "runtime/init/job.h"
#include "runtime/init/mpi_start.h"

namespace roundel {

/// Opens the transports that the job's hosts and settings call for. All ranks call it together.
Fabric open_transports(net::Bootstrap& bootstrap, const Job& job, MpiStart& mpi);

}  // namespace roundel
