#pragma once

#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"

namespace roundel::nccl {

/// For what NCCL lacks: brings the batch's tensors of this dtype to the host, has the CPU planes
/// reduce them, and takes the results back. Unlike all else, it waits for the GPU's stream.
void reduce_on_host(const Mission& mission, Gpu& gpu, DType dtype);

}  // namespace roundel::nccl
