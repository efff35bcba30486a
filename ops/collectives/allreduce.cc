#include <algorithm>

#include "ops/collectives/between_hosts.h"
#include "ops/collectives/collectives.h"
#include "ops/collectives/reducer.h"
#include "ops/collectives/rounds.h"

namespace roundel {
namespace {

/// Up to this many bytes read by each member, one round is faster than two despite the extra work.
constexpr std::size_t kMaxOneShotBytes = std::size_t{32} << 10;

/// Every member receives every input and reduces all of it.
void one_shot(const RankGroup& group, const Reduction& reduction, const BufferList& inputs,
              Reducer& reducer) {
  Rounds rounds(group, std::max<std::size_t>(group.size() - 1, 1));
  for (std::size_t offset = 0; offset < inputs.size(); offset += rounds.slot_bytes()) {
    const Range chunk = inputs.part(offset, rounds.slot_bytes());
    rounds.begin();
    rounds.send_to_all(0, inputs, chunk);
    for (std::size_t member = 0; member < group.size(); ++member) {
      rounds.receive(member, 0, chunk.size);
    }
    reducer.reduce(reduction, chunk, {group.me, inputs, /*prefetch_next=*/true}, rounds.exchange());
  }
}

/// Two members swap a chunk of their inputs at a time. Each writes its next chunk over the other's
/// while it reduces that, so a cache line carries data each time that it moves between the cores.
void pairwise_exchange(const RankGroup& group, const Reduction& reduction, const BufferList& inputs,
                       Reducer& reducer) {
  // The first chunk needs a pass of its own, which favors short chunks. But each chunk is a wait
  // for the other member, which is long if that has to share its core.
  constexpr std::size_t kChunks = 8;
  constexpr std::size_t kMinChunkBytes = std::size_t{32} << 10;
  if (inputs.size() == 0) return;
  Rounds rounds(group, 1);
  const std::size_t chunk_bytes = std::min(
      std::max(slice(inputs.whole(), 0, kChunks).size, kMinChunkBytes), rounds.slot_bytes());
  rounds.begin();
  rounds.fill(0, inputs, inputs.part(0, chunk_bytes));
  for (std::size_t offset = 0; offset < inputs.size(); offset += chunk_bytes) {
    reducer.reduce_and_refill(reduction, inputs.part(offset, chunk_bytes), {group.me, inputs},
                              rounds.swap_outboxes());
  }
}

/// Each member reduces one slice of a chunk and sends the result to all, which moves the fewest
/// bytes. The steps are pipelined: a round scatters one chunk and gathers the previous one.
void reducescatter_allgather(const RankGroup& group, const Reduction& reduction,
                             const BufferList& inputs, const BufferList& outputs,
                             Reducer& reducer) {
  const std::size_t members = group.size();
  const std::size_t reduced_slot = members;
  Rounds rounds(group, members + 1);
  const std::size_t chunk_bytes = members * rounds.slot_bytes();

  Range previous;
  Range chunk = inputs.part(0, chunk_bytes);
  while (chunk.size != 0 || previous.size != 0) {
    const Range mine = slice(chunk, group.me, members);
    rounds.begin();
    for (std::size_t member = 0; member < members; ++member) {
      rounds.send(member, member, inputs, slice(chunk, member, members));
      rounds.receive(member, group.me, mine.size);
    }
    rounds.send_to_all(reduced_slot, outputs, slice(previous, group.me, members));
    for (std::size_t member = 0; member < members; ++member) {
      rounds.receive(member, reduced_slot, slice(previous, member, members).size);
    }

    const auto received = rounds.exchange();
    const std::size_t to_reduce = mine.size == 0 ? 0 : members - 1;
    reducer.reduce(reduction, mine, {group.me, inputs}, received.first(to_reduce));
    for (const Received& reduced : received.subspan(to_reduce)) {
      outputs.write(slice(previous, reduced.member, members).offset, reduced.bytes);
    }
    previous = chunk;
    chunk = inputs.part(chunk.offset + chunk.size, chunk_bytes);
  }
}

}  // namespace

void allreduce(const CollectiveContext& context, Works works) {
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
      // Scaling all inputs scales their Adasum equally, so both factors can be applied first.
      Reducer reducer(dtype, outputs, 0);
      reducer.reduce({ReduceOp::sum, reduction.prescale, reduction.postscale}, inputs.whole(),
                     {context.own_member(), inputs}, {});
      adasum(context, dtype, outputs);
    } else if (context.spans_hosts()) {
      network_allreduce(context, dtype, reduction, inputs, outputs);
    } else {
      const RankGroup group = context.local_group();
      Reducer reducer(dtype, outputs, context.joined_count());
      if (group.size() == 2) {
        pairwise_exchange(group, reduction, inputs, reducer);
      } else if (group.size() == 1 || inputs.size() <= kMaxOneShotBytes / group.size()) {
        one_shot(group, reduction, inputs, reducer);
      } else {
        reducescatter_allgather(group, reduction, inputs, outputs, reducer);
      }
    }
  }
}

}  // namespace roundel
