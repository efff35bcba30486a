#include "ops/collectives/collectives.h"
#include "ops/collectives/layout.h"
#include "ops/collectives/reducer.h"

namespace roundel {
namespace {

/// `shares[m]` is what this member adds to member m's outputs.
void scatter(const Team& team, const Reduction& reduction, std::span<const BufferList> shares,
             Reducer& reducer) {
  Rounds rounds(team, team.size());
  const std::size_t step = rounds.slot_bytes();
  for (std::size_t offset = 0, end = longest(shares); offset < end; offset += step) {
    const Range mine = shares[team.me].part(offset, step);
    rounds.begin();
    for (std::size_t member = 0; member < team.size(); ++member) {
      rounds.send(member, member, shares[member], shares[member].part(offset, step));
      rounds.expect(member, team.me, mine.size);
    }
    reducer.reduce(reduction, mine, {team.me, shares[team.me], /*goes_on=*/true},
                   rounds.exchange());
  }
}

}  // namespace

void reducescatter(const CollectiveContext& context, Works works) {
  const Team team = context.everyone();
  for (const DType dtype : dtypes_of(works)) {
    const auto [shares, outputs] = scatter_rows(context, works, dtype);
    Reducer reducer(dtype, outputs, context.absent());
    scatter(team, works.front()->descriptor->reduction, shares, reducer);
  }
}

}  // namespace roundel
