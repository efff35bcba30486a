#pragma once

#include <span>

#include "ops/collectives/layout.h"

// The collectives for a set that spans hosts. Each chooses its algorithm only from values that all
// members have agreed on: sizes, dtypes, the reduction, the settings and the members' hosts.
namespace roundel {

void network_allreduce(const CollectiveContext& context, DType dtype, const Reduction& reduction,
                       const BufferList& inputs, const BufferList& outputs);

/// `shards` is this member's contribution to each member's outputs.
void network_reducescatter(const CollectiveContext& context, DType dtype,
                           const Reduction& reduction, std::span<const BufferList> shards,
                           const BufferList& outputs);

void network_allgatherv(const CollectiveContext& context, const GatherBuffers& buffers);

}  // namespace roundel
