#include "ops/cuda/kernel.h"

using namespace roundel::cuda;

// Without __grid_constant__, each thread would make its own copy of the argument.
extern "C" __global__ void __launch_bounds__(kTileThreads)
    roundel_move(const __grid_constant__ PackArgs args) {
  kernel::run_thread(args, blockIdx.x, threadIdx.x);
}

extern "C" __global__ void roundel_log(const LogArgs args) {
  kernel::write_log(args);
}
