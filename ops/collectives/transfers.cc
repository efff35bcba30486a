// The collectives that move bytes without looking at them: broadcast, allgather and alltoall.

#include <utility>
#include <vector>

#include "ops/collectives/collectives.h"
#include "ops/collectives/layout.h"

namespace roundel {
namespace {

/// One member's bytes for all, and where those of each go. A broadcast has a single sender.
struct Shares {
  BufferList inputs;
  /// `outputs[m]` takes what comes from member m.
  std::vector<BufferList> outputs;
  std::size_t senders;
  Cache cache = cache_for(total_size(outputs));

  [[nodiscard]] std::size_t slot_of(std::size_t sender) const { return senders == 1 ? 0 : sender; }
};

void share_on_host(const Team& team, const Shares& shares) {
  Rounds rounds(team, shares.senders);
  const std::size_t step = rounds.slot_bytes();
  // A lone sender cannot trade outboxes, so it would take each line back from a reader's core.
  const Cache outbox = shares.senders == 1 ? shares.cache : Cache::use;
  for (std::size_t offset = 0, end = longest(shares.outputs); offset < end; offset += step) {
    rounds.begin();
    const auto own = rounds.fill(0, shares.inputs, shares.inputs.part(offset, step), outbox);
    rounds.send_to_all(0, own.size());
    for (std::size_t member = 0; member < team.size(); ++member) {
      rounds.expect(member, 0, shares.outputs[member].part(offset, step).size);
    }
    rounds.post();
    shares.outputs[team.me].write(offset, own, shares.cache);
    for (const Rounds::Arrival& arrival : rounds.await()) {
      shares.outputs[arrival.member].write(offset, arrival.bytes, shares.cache);
    }
  }
}

/// A sender's bytes go to one member of each other host, which passes them on to its neighbours.
void share_by_host(const CollectiveContext& context, const Shares& shares) {
  const Team everyone = context.everyone();
  const CollectiveContext::Place here = context.place(everyone.me);
  const auto& hosts = context.hosts();
  const auto gateway = [&](std::size_t sender, std::size_t host) {
    return context.place(sender).index % hosts[host].size();
  };
  Rounds network(everyone, shares.senders);
  Rounds local(context.neighbours(), shares.senders);
  const std::size_t step = std::min(network.slot_bytes(), local.slot_bytes());

  std::vector<std::size_t> relayed;
  for (std::size_t offset = 0, end = longest(shares.outputs); offset < end; offset += step) {
    const auto size_from = [&](std::size_t sender) {
      return shares.outputs[sender].part(offset, step).size;
    };
    const auto relay = [&](std::size_t sender, std::span<const std::byte> bytes) {
      shares.outputs[sender].write(offset, bytes, shares.cache);
      if (hosts[here.host].size() == 1) return;
      local.fill(shares.slot_of(sender), bytes);
      local.send_to_all(shares.slot_of(sender), bytes.size());
    };

    network.begin();
    local.begin();
    relayed.clear();
    const auto own = network.fill(0, shares.inputs, shares.inputs.part(offset, step));
    for (std::size_t host = 0; host < hosts.size(); ++host) {
      network.send(hosts[host][gateway(everyone.me, host)], 0, own.size());
    }
    for (std::size_t sender = 0; sender < everyone.size(); ++sender) {
      if (gateway(sender, here.host) == here.index) {
        network.expect(sender, 0, size_from(sender));
      } else if (size_from(sender) != 0) {
        local.expect(gateway(sender, here.host), shares.slot_of(sender), size_from(sender));
        relayed.push_back(sender);
      }
    }
    network.post();
    relay(everyone.me, own);
    for (const Rounds::Arrival& arrival : network.await()) relay(arrival.member, arrival.bytes);
    auto sender = relayed.begin();
    for (const Rounds::Arrival& arrival : local.exchange()) {
      shares.outputs[*sender++].write(offset, arrival.bytes, shares.cache);
    }
  }
}

void share(const CollectiveContext& context, const Shares& shares) {
  context.spans_hosts() ? share_by_host(context, shares)
                        : share_on_host(context.everyone(), shares);
}

}  // namespace

void broadcast(const CollectiveContext& context, Works works) {
  const std::size_t root = context.member_of(works.front()->descriptor->root);
  const Team team = context.everyone();
  const TensorView nowhere;
  std::vector<BufferList> outputs(team.size());
  for (const Work* work : works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      const TensorView& output = work->outputs[tensor];
      const bool has_it = team.me == root && output == work->inputs[tensor];
      outputs[root].append(has_it ? nowhere : output,
                           {0, work->descriptor->tensors[tensor].bytes()});
    }
  }
  share(context, {team.me == root ? whole_inputs(works) : BufferList(), std::move(outputs), 1});
}

void allgather(const CollectiveContext& context, Works works, std::span<const std::int64_t> rows) {
  const Team team = context.everyone();
  share(context, {whole_inputs(works), allocate_outputs(context, works, rows), team.size()});
}

void alltoall(const CollectiveContext& context, Works works, std::span<const std::int64_t> rows) {
  const Team team = context.everyone();
  const std::vector<BufferList> outputs = allocate_outputs(context, works, rows);
  const std::vector<BufferList> inputs = split_inputs(context, works);

  Rounds rounds(team, team.size());
  const std::size_t step = rounds.slot_bytes();
  const Cache cache = cache_for(total_size(outputs));
  const std::size_t end = std::max(longest(inputs), longest(outputs));
  for (std::size_t offset = 0; offset < end; offset += step) {
    rounds.begin();
    for (std::size_t member = 0; member < team.size(); ++member) {
      rounds.send(member, member, inputs[member], inputs[member].part(offset, step));
      rounds.expect(member, team.me, outputs[member].part(offset, step).size);
    }
    rounds.post();
    const Range kept = inputs[team.me].part(offset, step);
    const std::byte* own = inputs[team.me].find_dense(kept);
    if (own == nullptr) own = rounds.fill(team.me, inputs[team.me], kept).data();
    outputs[team.me].write(offset, {own, kept.size}, cache);
    for (const Rounds::Arrival& arrival : rounds.await()) {
      outputs[arrival.member].write(offset, arrival.bytes, cache);
    }
  }
}

}  // namespace roundel
