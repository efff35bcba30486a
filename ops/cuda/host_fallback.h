#pragma once

#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"

namespace roundel::cuda {

/// For what NCCL lacks: brings the batch's tensors of this dtype to the host, has the CPU
/// transports reduce them, and takes the results back. Unlike all else, it waits for the GPU's
/// stream.
void reduce_on_host(const LaunchContext& launch_context, Gpu& gpu, DType dtype);

}  // namespace roundel::cuda
