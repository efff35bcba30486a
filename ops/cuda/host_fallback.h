#pragma once

#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"

namespace roundel::cuda {

/// Runs a reduction that NCCL lacks: copies the batch's tensors of `dtype` to the host, reduces
/// them over the CPU transports, and copies the results back. This blocks on Roundel's stream.
void reduce_on_host(const LaunchContext& launch, Gpu& gpu, Stream stream, DType dtype);

}  // namespace roundel::cuda
