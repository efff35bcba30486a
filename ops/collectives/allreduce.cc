#include <algorithm>

#include "ops/collectives/adasum.h"
#include "ops/collectives/collectives.h"
#include "ops/collectives/hierarchy.h"
#include "ops/collectives/reducer.h"

namespace roundel {
namespace {

/// Up to this many bytes to read on each member, one round of more work beats two rounds.
constexpr std::size_t kMostOneShotBytes = std::size_t{32} << 10;

/// Every member gets every input and reduces all of it. Two members can do no better.
void one_shot(const Team& team, const Reduction& reduction, const BufferList& inputs,
              Reducer& reducer) {
  Rounds rounds(team, std::max<std::size_t>(team.size() - 1, 1));
  for (std::size_t offset = 0; offset < inputs.size(); offset += rounds.slot_bytes()) {
    const Range chunk = inputs.part(offset, rounds.slot_bytes());
    rounds.begin();
    rounds.send_to_all(0, inputs, chunk);
    for (std::size_t member = 0; member < team.size(); ++member) {
      rounds.expect(member, 0, chunk.size);
    }
    reducer.reduce(reduction, chunk, {team.me, inputs, /*goes_on=*/true}, rounds.exchange());
  }
}

/// Each member reduces one slice of a chunk and then shares it, which moves the fewest bytes. The
/// two steps are pipelined: a round scatters one chunk and gathers the one before.
void scatter_then_gather(const Team& team, const Reduction& reduction, const BufferList& inputs,
                         const BufferList& outputs, Reducer& reducer) {
  const std::size_t members = team.size();
  const std::size_t reduced_slot = members;
  Rounds rounds(team, members + 1);
  const std::size_t chunk_bytes = members * rounds.slot_bytes();

  Range previous;
  Range chunk = inputs.part(0, chunk_bytes);
  while (chunk.size != 0 || previous.size != 0) {
    const Range mine = slice(chunk, team.me, members);
    rounds.begin();
    for (std::size_t member = 0; member < members; ++member) {
      rounds.send(member, member, inputs, slice(chunk, member, members));
      rounds.expect(member, team.me, mine.size);
    }
    rounds.send_to_all(reduced_slot, outputs, slice(previous, team.me, members));
    for (std::size_t member = 0; member < members; ++member) {
      rounds.expect(member, reduced_slot, slice(previous, member, members).size);
    }

    const auto arrivals = rounds.exchange();
    const std::size_t to_reduce = mine.size == 0 ? 0 : members - 1;
    reducer.reduce(reduction, mine, {team.me, inputs}, arrivals.first(to_reduce));
    for (const Rounds::Arrival& reduced : arrivals.subspan(to_reduce)) {
      outputs.write(slice(previous, reduced.member, members).offset, reduced.bytes);
    }
    previous = chunk;
    chunk = inputs.part(chunk.offset + chunk.size, chunk_bytes);
  }
}

}  // namespace

void allreduce(const CollectiveContext& context, Works works) {
  const Team team = context.everyone();
  const Reduction& reduction = works.front()->descriptor->reduction;
  for (const DType dtype : dtypes_of(works)) {
    BufferList inputs;
    BufferList outputs;
    for (const Work* work : works) {
      for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
        const TensorType& type = work->descriptor->tensors[tensor];
        if (type.dtype != dtype) continue;
        const Range whole{.offset = 0, .size = type.bytes()};
        inputs.append(work->inputs[tensor], whole);
        outputs.append(work->outputs[tensor], whole);
      }
    }
    if (reduction.op == ReduceOp::adasum) {
      // Scaling the inputs scales the result alike, so both factors can come first.
      Reducer reducer(dtype, outputs, 0);
      reducer.reduce({ReduceOp::sum, reduction.prescale, reduction.postscale},
                     inputs.part(0, inputs.size()), {team.me, inputs}, {});
      adasum(team, dtype, outputs);
      continue;
    }
    // Two members that exchange all they have are both exact and as frugal as can be.
    if (context.spans_hosts() && team.size() > 2 && !context.is_deterministic() &&
        reduces_in_stages(dtype, reduction)) {
      allreduce_by_host(context, dtype, reduction, inputs, outputs);
      continue;
    }
    Reducer reducer(dtype, outputs, context.absent());
    if (team.size() <= 2 || inputs.size() <= kMostOneShotBytes / team.size()) {
      one_shot(team, reduction, inputs, reducer);
    } else {
      scatter_then_gather(team, reduction, inputs, outputs, reducer);
    }
  }
}

}  // namespace roundel
