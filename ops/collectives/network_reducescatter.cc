#include <algorithm>
#include <vector>

#include "ops/collectives/between_hosts.h"
#include "ops/collectives/messages.h"
#include "ops/collectives/on_host.h"
#include "ops/collectives/reducer.h"
#include "ops/collectives/stages.h"

namespace roundel {
namespace {

/// The shard of a host's i-th member travels once around the ring of hosts, on rail i, and ends at
/// that member. Each host on its way adds its own members' contributions, which it has first
/// reduced through shared memory. So a link carries less than one copy of the data.
class RingReducescatter {
 public:
  RingReducescatter(const CollectiveContext& context, DType dtype, const Reduction& reduction,
                    std::span<const BufferList> shards, const BufferList& outputs)
      : context_(context),
        layout_(context.layout()),
        here_(context.position()),
        dtype_(dtype),
        shards_(shards),
        outputs_(outputs),
        stages_(context, dtype, reduction),
        rails_per_member_(count_parts(layout_.max_per_host, layout_.min_per_host)),
        chunk_bytes_(
            std::min(max_size(shards),
                     std::max(slot_size(message_bytes(context), rails_per_member_), kCacheLine))),
        partial_results_(2 * rails_per_member_ * chunk_bytes_) {}

  void run() {
    if (chunk_bytes_ == 0) return;
    run_pipeline(
        context_, count_parts(max_size(shards_), chunk_bytes_), layout_.hosts.size() - 1,
        [this](PipelineStep at, Messages& messages) { post(at, messages); },
        [this](PipelineStep at, std::span<const Received> received) { finish(at, received); });
  }

 private:
  [[nodiscard]] std::size_t host_behind(std::size_t distance) const {
    const std::size_t hosts = layout_.hosts.size();
    return (here_.host + hosts - distance) % hosts;
  }

  /// For each rail, this member's contribution to a chunk of a host's shards, and where the partial
  /// result goes.
  [[nodiscard]] std::vector<OwnedPart> parts_for(std::size_t host, PipelineStep at) const {
    const std::size_t local_size = layout_.local_ranks.size();
    std::vector<OwnedPart> parts;
    for (const std::size_t member : layout_.hosts[host]) {
      const std::size_t rail = parts.size();
      const Range range = shards_[member].part(at.chunk * chunk_bytes_, chunk_bytes_);
      const std::size_t slot = at.lane() * rails_per_member_ + rail / local_size;
      parts.push_back({rail % local_size, shards_[member].select(range),
                       host == here_.host && rail == here_.index
                           ? outputs_.select(range)
                           : partial_results_.list({slot * chunk_bytes_, range.size})});
    }
    return parts;
  }

  void reduce_here(std::span<const OwnedPart> parts) const {
    if (stages_.skips_host(context_)) return;
    reduce_on_host(context_.local_group(), dtype_, stages_.on_host, parts);
  }

  /// Where this host's sum is after `reduce_here`.
  [[nodiscard]] const BufferList& sum_here(const OwnedPart& part) const {
    return stages_.skips_host(context_) ? part.from : part.into;
  }

  void post(PipelineStep at, Messages& messages) const {
    const std::vector<OwnedPart> incoming = parts_for(host_behind(at.step + 2), at);
    for (std::size_t rail = 0; rail < incoming.size(); ++rail) {
      if (incoming[rail].owner != here_.index) continue;
      messages.receive(context_.member_on_rail(host_behind(1), rail), incoming[rail].from.size());
    }
    const std::vector<OwnedPart> outgoing = parts_for(host_behind(at.step + 1), at);
    if (at.step == 0) reduce_here(outgoing);
    const std::size_t next = (here_.host + 1) % layout_.hosts.size();
    for (std::size_t rail = 0; rail < outgoing.size(); ++rail) {
      if (outgoing[rail].owner != here_.index) continue;
      messages.send(context_.member_on_rail(next, rail),
                    at.step == 0 ? sum_here(outgoing[rail]) : outgoing[rail].into);
    }
  }

  void finish(PipelineStep at, std::span<const Received> received) const {
    const std::size_t host = host_behind(at.step + 2);
    const std::vector<OwnedPart> parts = parts_for(host, at);
    reduce_here(parts);
    for (const OwnedPart& part : parts) {
      if (part.owner != here_.index || part.into.size() == 0) continue;
      Reducer(dtype_, part.into, context_.joined_count())
          .reduce(host == here_.host ? stages_.complete : stages_.combine, part.into.whole(),
                  {context_.own_member(), sum_here(part)}, received.first(1));
      received = received.subspan(1);
    }
  }

  const CollectiveContext& context_;
  const HostLayout& layout_;
  HostLayout::Position here_;
  DType dtype_;
  std::span<const BufferList> shards_;
  const BufferList& outputs_;
  Stages stages_;
  /// The most rails that any member serves.
  std::size_t rails_per_member_;
  std::size_t chunk_bytes_;
  /// One chunk for each lane of the pipeline and each rail of this member.
  Scratch partial_results_;
};

/// Each member gets all contributions to its shard, and reduces them as it would on one host.
void reducescatter_in_rank_order(const CollectiveContext& context, DType dtype,
                                 const Reduction& reduction, std::span<const BufferList> shards,
                                 const BufferList& outputs) {
  const std::size_t me = context.own_member();
  const std::size_t chunk_bytes = slot_size(context.fabric().network->capacity(), shards.size());
  const auto range_of = [&](PipelineStep at, std::size_t member) {
    return shards[member].part(at.chunk * chunk_bytes, chunk_bytes);
  };
  const auto post = [&](PipelineStep at, Messages& messages) {
    for (std::size_t member = 0; member < shards.size(); ++member) {
      if (member == me) continue;
      messages.receive(member, range_of(at, me).size);
      messages.send(member, shards[member].select(range_of(at, member)));
    }
  };
  Reducer reducer(dtype, outputs, context.joined_count());
  const auto finish = [&](PipelineStep at, std::span<const Received> received) {
    reducer.reduce(reduction, range_of(at, me), {me, shards[me]}, received);
  };
  run_pipeline(context, count_parts(max_size(shards), chunk_bytes), 1, post, finish);
}

}  // namespace

void network_reducescatter(const CollectiveContext& context, DType dtype,
                           const Reduction& reduction, std::span<const BufferList> shards,
                           const BufferList& outputs) {
  if (!Stages::are_allowed(context, dtype, reduction)) {
    return reducescatter_in_rank_order(context, dtype, reduction, shards, outputs);
  }
  RingReducescatter(context, dtype, reduction, shards, outputs).run();
}

}  // namespace roundel
