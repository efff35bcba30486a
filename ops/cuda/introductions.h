#pragma once

#include <cstdint>

#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"
#include "process_sets/topology.h"

// What ranks tell each other, over the CPU planes, before they have a communicator.
namespace roundel::nccl {

/// Returns whether all hold the communicator with this serial, where 0 is none. Throws a mismatch,
/// on all of them, if NCCL would fail or hang on their GPUs or versions.
bool introduce(const Mission& mission, const Gpu& gpu, const Topology& topology,
               std::uint64_t serial);

void share_from_first(const Mission& mission, UniqueId& id);

}  // namespace roundel::nccl
