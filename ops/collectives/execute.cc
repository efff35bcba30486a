#include "ops/collectives/execute.h"

#include "ops/collectives/collectives.h"

namespace roundel {

void execute(const Batch& batch, std::span<Work* const> works, const ProcessSet& set, Rank rank,
             const Fabric& fabric, const WaitCallback& on_wait) {
  const CollectiveContext context(fabric, set, batch.joined, rank, on_wait);
  switch (works.front()->descriptor->kind) {
    case Kind::allreduce: allreduce(context, works); break;
    case Kind::reducescatter: reducescatter(context, works); break;
    case Kind::broadcast:
    case Kind::send_recv: broadcast(context, works); break;
    case Kind::allgather: allgather(context, works, batch.rows.expand()); break;
    case Kind::alltoall: alltoall(context, works, batch); break;
    // Negotiation already acts as a barrier, and the controller handles the other kinds.
    case Kind::barrier:
    case Kind::add_set:
    case Kind::remove_set:
    case Kind::join:
    case Kind::reset: break;
  }
}

}  // namespace roundel
