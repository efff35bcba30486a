#pragma once

#include "ops/fabric.h"
#include "runtime/job.h"
#include "runtime/mpi_start.h"

namespace roundel {

/// Opens the planes that the job's hosts and settings call for. All ranks call it together.
Fabric open_planes(net::Meeting& meeting, const Job& job, MpiStart& mpi);

}  // namespace roundel
