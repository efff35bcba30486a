#pragma once

#include "base/descriptor.h"
#include "ops/collectives/buffer_list.h"
#include "ops/collectives/context.h"

namespace roundel {

/// Whether partial results can stand in for their inputs, give or take rounding. Scaled integers
/// are only exact as a whole.
bool reduces_in_stages(DType dtype, const Reduction& reduction);

/// The allreduce for a set that spans hosts, which sends each host's data over the network once
/// rather than each rank's.
void allreduce_by_host(const CollectiveContext& context, DType dtype, const Reduction& reduction,
                       const BufferList& inputs, const BufferList& outputs);

}  // namespace roundel
