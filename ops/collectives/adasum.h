#pragma once

#include "ops/collectives/buffer_list.h"
#include "ops/collectives/context.h"

namespace roundel {

/// Replaces each of `tensors` by its Adasum over the group, computed pairwise up a tree: members 0
/// and 1, members 2 and 3, then those two results, and so on.
void adasum(const RankGroup& group, DType dtype, const BufferList& tensors);

}  // namespace roundel
