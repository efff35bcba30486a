#pragma once

namespace roundel {

/// Whether this installation has the Open MPI plugin.
bool has_mpi_plugin();

/// The version of NCCL that this installation's CUDA plugin was built with, or 0 if it has none.
int nccl_plugin_version();

}  // namespace roundel
