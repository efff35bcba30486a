#pragma once

#include "ops/transport/fabric.h"
#include "runtime/init/job.h"
#include "runtime/init/mpi_start.h"

namespace roundel {

/// Opens the planes that the job's hosts and settings call for. All ranks call it together.
Fabric open_planes(net::Meeting& meeting, const Job& job, MpiStart& mpi);

}  // namespace roundel
