#include "runtime/init/plugins.h"

#include "ops/cuda/gpu.h"
#include "ops/transport/mpi/library.h"

namespace roundel {

bool has_mpi_plugin() {
  return mpi::Library::is_built();
}

int nccl_plugin_version() {
  return cuda::Gpu::built_version();
}

}  // namespace roundel
