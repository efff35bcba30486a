#pragma once

#include <cstdint>

#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"
#include "process_sets/topology.h"

// What ranks exchange over the CPU transports before they have an NCCL communicator.
namespace roundel::cuda {

/// Returns whether all active members hold the communicator with this `serial` (0 for none). If
/// not, and if they share a GPU or differ in NCCL version, every member throws a mismatch error.
bool handshake(const LaunchContext& launch, const Gpu& gpu, const Topology& topology,
               std::uint64_t serial);

void broadcast_unique_id(const LaunchContext& launch, UniqueId& id);

}  // namespace roundel::cuda
