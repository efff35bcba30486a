#include "ops/collectives/collectives.h"
#include "ops/collectives/layout.h"
#include "ops/collectives/reducer.h"

namespace roundel {

void reducescatter(const CollectiveContext& context, Works works) {
  const RankGroup group = context.full_group();
  const Reduction& reduction = works.front()->descriptor->reduction;
  for (const DType dtype : dtypes_of(works)) {
    const auto [shards, outputs] = reducescatter_layout(context, works, dtype);
    Reducer reducer(dtype, outputs, context.joined_count());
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
}

}  // namespace roundel
