#include <algorithm>
#include <numeric>
#include <vector>

#include "ops/collectives/collectives.h"
#include "ops/collectives/layout.h"
#include "ops/collectives/messages.h"
#include "ops/collectives/rounds.h"

namespace roundel {
namespace {

/// For a larger part, a message of its own costs little beside its bytes.
constexpr std::size_t kMaxAggregatedPart = std::size_t{16} << 10;
/// Aggregation needs a copy of the input.
constexpr std::size_t kMaxAggregatedInput = std::size_t{4} << 20;
constexpr std::size_t kMaxPeersAtOnce = 8;

using Lists = std::span<const BufferList>;

void exchange_on_host(const RankGroup& group, Lists inputs, Lists outputs) {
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
    for (const Received& received : rounds.await()) {
      outputs[received.member].write(offset, received.bytes, cache);
    }
  }
}

/// Exchanges `inputs[i]` and `outputs[i]` with member `peers[i]`, unless that is on this host. This
/// member is one of `peers`. It sends to a few that are ahead of it at a time, and receives from
/// those as far behind, so no member has to receive from everyone at once.
void exchange_between_hosts(const CollectiveContext& context, std::span<const std::size_t> peers,
                            Lists inputs, Lists outputs) {
  const std::size_t count = peers.size();
  const auto me =
      static_cast<std::size_t>(std::ranges::find(peers, context.own_member()) - peers.begin());
  const std::size_t at_once = std::min(count - 1, kMaxPeersAtOnce);
  const std::size_t chunk_bytes =
      std::min(message_bytes(context), slot_size(context.fabric().network->capacity(), at_once));
  const auto is_remote = [&](std::size_t peer) {
    return context.layout().positions[peers[peer]].host != context.position().host;
  };

  for (std::size_t first = 1; first < count; first += at_once) {
    std::vector<std::size_t> receivers;
    std::vector<std::size_t> senders;
    std::size_t bytes = 0;
    for (std::size_t distance = first; distance < std::min(first + at_once, count); ++distance) {
      const std::size_t ahead = (me + distance) % count;
      const std::size_t behind = (me + count - distance) % count;
      if (is_remote(ahead)) bytes = std::max(bytes, inputs[receivers.emplace_back(ahead)].size());
      if (is_remote(behind)) bytes = std::max(bytes, outputs[senders.emplace_back(behind)].size());
    }
    const auto post = [&](PipelineStep at, Messages& messages) {
      const auto chunk_of = [&](const BufferList& list) {
        return list.select(list.part(at.chunk * chunk_bytes, chunk_bytes));
      };
      for (const std::size_t peer : senders) messages.receive(peers[peer], chunk_of(outputs[peer]));
      for (const std::size_t peer : receivers) messages.send(peers[peer], chunk_of(inputs[peer]));
    };
    run_pipeline(context, count_parts(bytes, chunk_bytes), 1, post,
                 [](PipelineStep, std::span<const Received>) {});
  }
}

/// Each part goes straight to its receiver: through shared memory, or in a message of its own.
void direct_alltoall(const CollectiveContext& context, Lists inputs, Lists outputs) {
  std::vector<BufferList> local_inputs;
  std::vector<BufferList> local_outputs;
  for (const std::size_t member : context.layout().hosts[context.position().host]) {
    local_inputs.push_back(inputs[member]);
    local_outputs.push_back(outputs[member]);
  }
  exchange_on_host(context.local_group(), local_inputs, local_outputs);
  std::vector<std::size_t> everyone(inputs.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  exchange_between_hosts(context, everyone, inputs, outputs);
}

/// The i-th member of a host collects, through shared memory, what its host has for the members of
/// rail i. So it sends one message to each host, and not to each rank. All parts have the same
/// size.
void aggregated_alltoall(const CollectiveContext& context, Lists inputs, Lists outputs) {
  const std::vector<std::vector<std::size_t>>& hosts = context.layout().hosts;
  const std::size_t local_size = hosts.front().size();
  const std::size_t part = inputs.front().size();
  const Scratch collected(inputs.size() * part);
  std::vector<BufferList> to_rail(local_size);
  std::vector<BufferList> from_neighbour(local_size);
  std::vector<BufferList> to_host(hosts.size());
  std::vector<BufferList> from_host(hosts.size());
  std::vector<std::size_t> rail;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    rail.push_back(hosts[host][context.position().index]);
    to_host[host] = collected.list({host * local_size * part, local_size * part});
    for (std::size_t index = 0; index < local_size; ++index) {
      const std::size_t member = hosts[host][index];
      to_rail[index].append(inputs[member], {0, part});
      from_neighbour[index].append(to_host[host], {index * part, part});
      from_host[host].append(outputs[member], {0, part});
    }
  }
  exchange_on_host(context.local_group(), to_rail, from_neighbour);
  exchange_between_hosts(context, rail, to_host, from_host);
  from_host[context.position().host].write(to_host[context.position().host]);
}

bool should_aggregate(const CollectiveContext& context, const Batch& batch, Lists inputs) {
  const HostLayout& layout = context.layout();
  const std::size_t part = inputs.front().size();
  // Only a vote proves that the other members have the same splits, and so decide alike.
  return batch.by_vote && layout.min_per_host == layout.max_per_host && layout.min_per_host > 1 &&
         part <= std::min(kMaxAggregatedPart, kMaxAggregatedInput / inputs.size()) &&
         std::ranges::all_of(inputs, [=](const BufferList& each) { return each.size() == part; });
}

}  // namespace

void alltoall(const CollectiveContext& context, Works works, const Batch& batch) {
  const std::vector<BufferList> outputs = split_outputs(context, works, batch.rows.expand());
  check_discardable(works, outputs);
  const std::vector<BufferList> inputs = split_inputs(context, works);
  if (!context.spans_hosts()) {
    exchange_on_host(context.local_group(), inputs, outputs);
  } else if (!has_root(works.front()->descriptor->kind) &&
             should_aggregate(context, batch, inputs)) {
    aggregated_alltoall(context, inputs, outputs);
  } else {
    direct_alltoall(context, inputs, outputs);
  }
}

}  // namespace roundel
