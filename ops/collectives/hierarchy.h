#pragma once

#include "base/descriptor.h"
#include "ops/collectives/buffer_list.h"
#include "ops/collectives/context.h"

namespace roundel {

/// Whether reducing partial results gives the same answer apart from rounding. It does not for
/// scaled or averaged integers, whose partial results would be truncated or would overflow.
bool reduces_in_stages(DType dtype, const Reduction& reduction);

/// The allreduce for a set that spans hosts. It reduces within each host first, so the network
/// carries one copy of the data for each host instead of one for each rank.
void hierarchical_allreduce(const CollectiveContext& context, DType dtype,
                            const Reduction& reduction, const BufferList& inputs,
                            const BufferList& outputs);

}  // namespace roundel
