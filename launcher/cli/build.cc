#include "launcher/cli/build.h"

#include "base/text.h"

namespace roundel::launcher {

std::string describe_build() {
  const std::string_view mpi = ROUNDEL_MPI_BUILT != 0 ? "    [X] MPI\n" : "    [ ] MPI\n";
  const std::string_view nccl = ROUNDEL_NCCL_BUILT != 0 ? "    [X] NCCL\n" : "    [ ] NCCL\n";
  return concat("Roundel v" ROUNDEL_VERSION ":\n\n",
                "Available Frameworks:\n    [X] TensorFlow\n    [X] PyTorch\n    [ ] MXNet\n",
                "    [X] JAX\n\n", "Available Controllers:\n", mpi, "    [X] Gloo\n\n",
                "Available Tensor Operations:\n", nccl, "    [ ] DDL\n    [ ] CCL\n", mpi,
                "    [X] Gloo\n\nGloo stands for Roundel's own transports: shared memory and TCP.");
}

}  // namespace roundel::launcher
