#pragma once

#include <cstdint>

#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"
#include "process_sets/topology.h"

// What ranks tell each other, over the CPU transports, before they have a communicator.
namespace roundel::cuda {

/// Returns whether all hold the communicator with this serial, where 0 is none. Throws a mismatch,
/// on all of them, if NCCL would fail or hang on their GPUs or versions.
bool introduce(const LaunchContext& launch_context, const Gpu& gpu, const Topology& topology,
               std::uint64_t serial);

void share_from_first(const LaunchContext& launch_context, UniqueId& id);

}  // namespace roundel::cuda
