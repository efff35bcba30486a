#include "ops/collectives/between_hosts.h"
#include "ops/collectives/collectives.h"
#include "ops/collectives/layout.h"
#include "ops/collectives/reducer.h"
#include "ops/collectives/rounds.h"

namespace roundel {
namespace {

void reducescatter_on_host(const RankGroup& group, const Reduction& reduction,
                           std::span<const BufferList> shards, Reducer& reducer) {
  Rounds rounds(group, group.size());
  const std::size_t step = rounds.slot_bytes();
  for (std::size_t offset = 0, end = max_size(shards); offset < end; offset += step) {
    const Range mine = shards[group.me].part(offset, step);
    rounds.begin();
    for (std::size_t member = 0; member < group.size(); ++member) {
      rounds.send(member, member, shards[member], shards[member].part(offset, step));
      rounds.receive(member, group.me, mine.size);
    }
    reducer.reduce(reduction, mine, {group.me, shards[group.me], /*prefetch_next=*/true},
                   rounds.exchange());
  }
}

}  // namespace

void reducescatter(const CollectiveContext& context, Works works) {
  const Reduction& reduction = works.front()->descriptor->reduction;
  for (const DType dtype : dtypes_of(works)) {
    const auto [shards, outputs] = reducescatter_layout(context, works, dtype);
    if (context.spans_hosts()) {
      network_reducescatter(context, dtype, reduction, shards, outputs);
    } else {
      Reducer reducer(dtype, outputs, context.joined_count());
      reducescatter_on_host(context.local_group(), reduction, shards, reducer);
    }
  }
}

}  // namespace roundel
