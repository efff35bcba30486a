// Allgather, and broadcast, which is an allgather with a single sender.

#include <utility>
#include <vector>

#include "ops/collectives/between_hosts.h"
#include "ops/collectives/collectives.h"
#include "ops/collectives/layout.h"
#include "ops/collectives/rounds.h"

namespace roundel {
namespace {

void allgatherv_on_host(const RankGroup& group, const GatherBuffers& buffers) {
  Rounds rounds(group, buffers.senders);
  const std::size_t step = rounds.slot_bytes();
  // A single sender cannot swap outboxes, so a cached store would fetch each line from a reader.
  const Cache outbox = buffers.senders == 1 ? buffers.cache : Cache::use;
  for (std::size_t offset = 0, end = max_size(buffers.outputs); offset < end; offset += step) {
    rounds.begin();
    const auto own = rounds.fill(0, buffers.inputs, buffers.inputs.part(offset, step), outbox);
    rounds.send_to_all(0, own.size());
    for (std::size_t member = 0; member < group.size(); ++member) {
      rounds.receive(member, 0, buffers.outputs[member].part(offset, step).size);
    }
    rounds.post();
    buffers.outputs[group.me].write(offset, own, buffers.cache);
    for (const Received& received : rounds.await()) {
      buffers.outputs[received.member].write(offset, received.bytes, buffers.cache);
    }
  }
}

void allgatherv(const CollectiveContext& context, const GatherBuffers& buffers) {
  context.spans_hosts() ? network_allgatherv(context, buffers)
                        : allgatherv_on_host(context.local_group(), buffers);
}

}  // namespace

void broadcast(const CollectiveContext& context, Works works, const Batch& batch) {
  const std::size_t root = context.member_of(root_of(*works.front()->descriptor, batch));
  const bool is_root = context.own_member() == root;
  const TensorView discard;
  std::vector<BufferList> outputs(context.ranks().size());
  for (const Work* work : works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      const TensorView& output = work->outputs[tensor];
      const bool is_in_place = is_root && output == work->inputs[tensor];
      outputs[root].append(is_in_place ? discard : output,
                           {0, work->descriptor->tensors[tensor].bytes()});
    }
  }
  allgatherv(context, {is_root ? whole_inputs(works) : BufferList(), std::move(outputs), 1});
}

void allgather(const CollectiveContext& context, Works works, std::span<const std::int64_t> rows) {
  const std::size_t senders = context.ranks().size();
  std::vector<BufferList> outputs = split_outputs(context, works, rows);
  check_discardable(works, outputs);
  BufferList inputs = whole_inputs(works);
  BufferList& own = outputs[context.own_member()];
  // FSDP gathers into a buffer that already holds this rank's part.
  const TensorView discard;
  if (const std::byte* place = own.find_dense(own.whole());
      place != nullptr && place == inputs.find_dense(inputs.whole())) {
    own = {};
    own.append(discard, inputs.whole());
  }
  allgatherv(context, {std::move(inputs), std::move(outputs), senders});
}

}  // namespace roundel
