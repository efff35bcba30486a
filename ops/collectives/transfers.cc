// The collectives that only copy data: broadcast, allgather and alltoall.

#include <utility>
#include <vector>

#include "ops/collectives/collectives.h"
#include "ops/collectives/layout.h"

namespace roundel {
namespace {

/// The buffers of an allgather with uneven sizes. A broadcast is the case with a single sender.
struct GatherBuffers {
  BufferList inputs;
  /// `outputs[m]` receives the data of member m.
  std::vector<BufferList> outputs;
  std::size_t senders;
  Cache cache = cache_for(total_size(outputs));

  [[nodiscard]] std::size_t slot_of(std::size_t sender) const { return senders == 1 ? 0 : sender; }
};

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
    for (const Rounds::Received& received : rounds.await()) {
      buffers.outputs[received.member].write(offset, received.bytes, buffers.cache);
    }
  }
}

/// A sender's data goes to one gateway member on each host, which forwards it within the host.
void hierarchical_allgatherv(const CollectiveContext& context, const GatherBuffers& buffers) {
  const RankGroup group = context.full_group();
  const CollectiveContext::HostPosition here = context.position(group.me);
  const auto& hosts = context.hosts();
  const auto gateway = [&](std::size_t sender, std::size_t host) {
    return context.position(sender).index % hosts[host].size();
  };
  Rounds network(group, buffers.senders);
  Rounds local(context.local_group(), buffers.senders);
  const std::size_t step = std::min(network.slot_bytes(), local.slot_bytes());

  std::vector<std::size_t> relayed;
  for (std::size_t offset = 0, end = max_size(buffers.outputs); offset < end; offset += step) {
    const auto size_from = [&](std::size_t sender) {
      return buffers.outputs[sender].part(offset, step).size;
    };
    const auto relay = [&](std::size_t sender, std::span<const std::byte> bytes) {
      buffers.outputs[sender].write(offset, bytes, buffers.cache);
      if (hosts[here.host].size() == 1) return;
      local.fill(buffers.slot_of(sender), bytes);
      local.send_to_all(buffers.slot_of(sender), bytes.size());
    };

    network.begin();
    local.begin();
    relayed.clear();
    const auto own = network.fill(0, buffers.inputs, buffers.inputs.part(offset, step));
    for (std::size_t host = 0; host < hosts.size(); ++host) {
      network.send(hosts[host][gateway(group.me, host)], 0, own.size());
    }
    for (std::size_t sender = 0; sender < group.size(); ++sender) {
      if (gateway(sender, here.host) == here.index) {
        network.receive(sender, 0, size_from(sender));
      } else if (size_from(sender) != 0) {
        local.receive(gateway(sender, here.host), buffers.slot_of(sender), size_from(sender));
        relayed.push_back(sender);
      }
    }
    network.post();
    relay(group.me, own);
    for (const Rounds::Received& received : network.await()) relay(received.member, received.bytes);
    auto sender = relayed.begin();
    for (const Rounds::Received& received : local.exchange()) {
      buffers.outputs[*sender++].write(offset, received.bytes, buffers.cache);
    }
  }
}

void allgatherv(const CollectiveContext& context, const GatherBuffers& buffers) {
  context.spans_hosts() ? hierarchical_allgatherv(context, buffers)
                        : allgatherv_on_host(context.full_group(), buffers);
}

}  // namespace

void broadcast(const CollectiveContext& context, Works works) {
  const std::size_t root = context.member_of(works.front()->descriptor->root);
  const RankGroup group = context.full_group();
  const TensorView discard;
  std::vector<BufferList> outputs(group.size());
  for (const Work* work : works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      const TensorView& output = work->outputs[tensor];
      const bool is_in_place = group.me == root && output == work->inputs[tensor];
      outputs[root].append(is_in_place ? discard : output,
                           {0, work->descriptor->tensors[tensor].bytes()});
    }
  }
  allgatherv(context,
             {group.me == root ? whole_inputs(works) : BufferList(), std::move(outputs), 1});
}

void allgather(const CollectiveContext& context, Works works, std::span<const std::int64_t> rows) {
  const std::size_t senders = context.ranks().size();
  allgatherv(context, {whole_inputs(works), allocate_outputs(context, works, rows), senders});
}

void alltoall(const CollectiveContext& context, Works works, std::span<const std::int64_t> rows) {
  const RankGroup group = context.full_group();
  const std::vector<BufferList> outputs = allocate_outputs(context, works, rows);
  const std::vector<BufferList> inputs = split_inputs(context, works);

  Rounds rounds(group, group.size());
  const std::size_t step = rounds.slot_bytes();
  const Cache cache = cache_for(total_size(outputs));
  const std::size_t end = std::max(max_size(inputs), max_size(outputs));
  for (std::size_t offset = 0; offset < end; offset += step) {
    rounds.begin();
    for (std::size_t member = 0; member < group.size(); ++member) {
      rounds.send(member, member, inputs[member], inputs[member].part(offset, step));
      rounds.receive(member, group.me, outputs[member].part(offset, step).size);
    }
    rounds.post();
    const Range kept = inputs[group.me].part(offset, step);
    const std::byte* own = inputs[group.me].find_dense(kept);
    if (own == nullptr) own = rounds.fill(group.me, inputs[group.me], kept).data();
    outputs[group.me].write(offset, {own, kept.size}, cache);
    for (const Rounds::Received& received : rounds.await()) {
      outputs[received.member].write(offset, received.bytes, cache);
    }
  }
}

}  // namespace roundel
