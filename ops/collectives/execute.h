#pragma once

#include <span>

#include "base/batch.h"
#include "ops/collectives/fabric.h"
#include "ops/work.h"
#include "process_sets/process_set.h"

namespace roundel {

/// Runs this rank's part of a batch on host memory. `works` are the batch's operations, in order.
/// Throws if a transport fails or is interrupted.
void execute(const Batch& batch, std::span<Work* const> works, const ProcessSet& set, Rank rank,
             const Fabric& fabric, const WaitCallback& on_wait);

}  // namespace roundel
