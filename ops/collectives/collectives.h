#pragma once

#include <cstdint>
#include <span>

#include "ops/collectives/rounds.h"
#include "ops/work.h"

// The collectives on host memory. Each runs a whole batch. `rows` is `Batch::rows`.
namespace roundel {

using Works = std::span<Work* const>;

void allreduce(const CollectiveContext& context, Works works);
void reducescatter(const CollectiveContext& context, Works works);
void broadcast(const CollectiveContext& context, Works works);
void allgather(const CollectiveContext& context, Works works, std::span<const std::int64_t> rows);
void alltoall(const CollectiveContext& context, Works works, std::span<const std::int64_t> rows);

// The algorithms that `allreduce` chooses from.

/// Replaces each of `tensors` by its Adasum over the group, computed pairwise up a tree: members 0
/// and 1, members 2 and 3, then those two results, and so on.
void adasum(const RankGroup& group, DType dtype, const BufferList& tensors);

/// Whether reducing partial results gives the same answer apart from rounding. It does not for
/// scaled or averaged integers, whose partial results would be truncated or would overflow.
bool reduces_in_stages(DType dtype, const Reduction& reduction);

/// The allreduce for a set that spans hosts. It reduces within each host first, so the network
/// carries one copy of the data for each host instead of one for each rank.
void hierarchical_allreduce(const CollectiveContext& context, DType dtype,
                            const Reduction& reduction, const BufferList& inputs,
                            const BufferList& outputs);

}  // namespace roundel
