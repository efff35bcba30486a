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

}  // namespace roundel
