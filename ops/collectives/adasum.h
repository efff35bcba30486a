#pragma once

#include "ops/collectives/buffer_list.h"
#include "ops/collectives/context.h"

namespace roundel {

/// Replaces each of `tensors` by its Adasum over the team, taken pairwise up a tree: ranks 0 and 1,
/// 2 and 3, then those two results, and so on.
void adasum(const Team& team, DType dtype, const BufferList& tensors);

}  // namespace roundel
