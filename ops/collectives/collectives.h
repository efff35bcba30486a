#pragma once

#include <cstdint>
#include <span>

#include "base/batch.h"
#include "ops/collectives/buffer_list.h"
#include "ops/collectives/context.h"
#include "ops/work.h"

// The collectives on host memory. Each runs a whole batch. `rows` is `Batch::rows`.
namespace roundel {

using Works = std::span<Work* const>;

inline Rank root_of(const Descriptor& descriptor, const Batch& batch) {
  return descriptor.is_from_any_rank() ? batch.root : descriptor.root;
}

void allreduce(const CollectiveContext& context, Works works);
/// Also runs a reduce.
void reducescatter(const CollectiveContext& context, Works works);
/// Also runs a send and its receive.
void broadcast(const CollectiveContext& context, Works works, const Batch& batch);
void allgather(const CollectiveContext& context, Works works, std::span<const std::int64_t> rows);
/// Also runs a gather or a scatter, in which most parts are empty.
void alltoall(const CollectiveContext& context, Works works, const Batch& batch);

/// Replaces each of `tensors` by its Adasum over the members, computed pairwise up a tree: members
/// 0 and 1, members 2 and 3, then those two results, and so on.
void adasum(const CollectiveContext& context, DType dtype, const BufferList& tensors);

}  // namespace roundel
