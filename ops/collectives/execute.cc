#include "ops/collectives/execute.h"

#include <algorithm>
#include <list>

#include "ops/collectives/collectives.h"

namespace roundel {
namespace {

/// Replaces the work's inputs by copies, which last as long as `memory`.
void copy_inputs(Work& work, std::list<Scratch>& memory) {
  const auto replace = [&](TensorView& view) {
    if (view.size() == 0) return;
    const TensorView& copy = memory.emplace_back(view.size()).view();
    view.read(0, copy.extent());
    view = copy;
  };
  std::ranges::for_each(work.inputs, replace);
  std::ranges::for_each(work.input_parts, replace);
}

}  // namespace

void execute(const Batch& batch, std::span<Work* const> works, const ProcessSet& set, Rank rank,
             const Fabric& fabric, const WaitCallback& on_wait) {
  const CollectiveContext context(fabric, set, batch.joined, rank, on_wait);
  std::list<Scratch> copies;
  for (Work* work : works) {
    if (work->copies_inputs) copy_inputs(*work, copies);
  }
  switch (works.front()->descriptor->kind) {
    case Kind::allreduce: allreduce(context, works); break;
    case Kind::reduce:
    case Kind::reducescatter: reducescatter(context, works); break;
    case Kind::broadcast:
    case Kind::send_recv: broadcast(context, works, batch); break;
    case Kind::allgather: allgather(context, works, batch.rows.expand()); break;
    case Kind::gather:
    case Kind::scatter:
    case Kind::alltoall: alltoall(context, works, batch); break;
    // Negotiation already acts as a barrier, and the controller handles the other kinds.
    case Kind::barrier:
    case Kind::add_set:
    case Kind::remove_set:
    case Kind::add_group:
    case Kind::join:
    case Kind::reset: break;
  }
}

}  // namespace roundel
