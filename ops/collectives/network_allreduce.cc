#include <algorithm>
#include <vector>

#include "ops/collectives/between_hosts.h"
#include "ops/collectives/messages.h"
#include "ops/collectives/on_host.h"
#include "ops/collectives/reducer.h"
#include "ops/collectives/schedule.h"
#include "ops/collectives/stages.h"

namespace roundel {
namespace {

/// The data is cut into chunks, and each chunk into one piece for each rail. A member
///
/// 1. reduces its rail's piece over the members of its host, through shared memory,
/// 2. allreduces it with the other hosts, in the steps of a `Schedule`, and
/// 3. shares the result with the other members of its host.
///
/// So the network carries the data once for each host, not for each rank. Each part of a piece goes
/// through 1 just before its first step and through 3 just after its last, so that the work in
/// shared memory overlaps the messages. The outputs hold the partial results.
class HierarchicalAllreduce {
 public:
  HierarchicalAllreduce(const CollectiveContext& context, DType dtype, const Reduction& reduction,
                        const BufferList& inputs, const BufferList& outputs)
      : context_(context),
        here_(context.position()),
        dtype_(dtype),
        inputs_(inputs),
        outputs_(outputs),
        stages_(context, dtype, reduction),
        reducer_(dtype, outputs, context.joined_count()),
        rails_(inputs.size() <= kMaxOneRailBytes ? 1 : context.layout().min_per_host),
        schedule_(choose_schedule()),
        chunk_bytes_(choose_chunk_bytes()) {}

  void run() {
    run_pipeline(
        context_, count_parts(inputs_.size(), chunk_bytes_), schedule_.steps.size(),
        [this](PipelineStep at, Messages& messages) { post(at, messages); },
        [this](PipelineStep at, std::span<const Received> received) { finish(at, received); });
  }

 private:
  using Endpoint = Schedule::Endpoint;

  [[nodiscard]] Schedule choose_schedule() const {
    const std::size_t hosts = context_.layout().hosts.size();
    return choose_algorithm(hosts, inputs_.size() / rails_)(here_.host, hosts);
  }

  [[nodiscard]] std::size_t choose_chunk_bytes() const {
    // Nothing overlaps the first chunk's copy or the last one's reduction, so keep those short.
    constexpr std::size_t kEfficientMessage = std::size_t{256} << 10;
    const std::size_t wanted = std::max(kEfficientMessage, inputs_.size() / rails_ / 16);
    const std::size_t part =
        slot_size(std::min(wanted, message_bytes(context_)), schedule_.parts_per_message);
    return rails_ * schedule_.parts * std::max(part, kCacheLine);
  }

  /// Empty for a member that has no rail.
  [[nodiscard]] Range range_of(std::size_t chunk, std::size_t rail, const Endpoint& parts) const {
    if (rail >= rails_) return {};
    const Range piece = slice(inputs_.part(chunk * chunk_bytes_, chunk_bytes_), rail, rails_);
    return slice(piece, parts.first_part, schedule_.parts, parts.parts);
  }

  /// The buffers that hold this host's current value of the parts.
  [[nodiscard]] const BufferList& current(const Endpoint& parts) const {
    return parts.is_fresh && stages_.skips_host(context_) ? inputs_ : outputs_;
  }

  [[nodiscard]] std::vector<OwnedPart> on_each_rail(std::size_t chunk, const Endpoint& parts,
                                                    const BufferList& from) const {
    std::vector<OwnedPart> owned;
    for (std::size_t rail = 0; rail < rails_; ++rail) {
      const Range range = range_of(chunk, rail, parts);
      owned.push_back({rail, from.select(range), outputs_.select(range)});
    }
    return owned;
  }

  void reduce_if_fresh(std::size_t chunk, const Endpoint& parts) const {
    if (!parts.is_fresh || stages_.skips_host(context_)) return;
    reduce_on_host(context_.local_group(), dtype_, stages_.on_host,
                   on_each_rail(chunk, parts, inputs_));
  }

  void post(PipelineStep at, Messages& messages) const {
    const auto& [to, from, effect] = schedule_.steps[at.step];
    if (from) {
      const std::size_t sender = context_.member_on_rail(from->host, here_.index);
      const Range range = range_of(at.chunk, here_.index, *from);
      if (effect == Schedule::Effect::replace) {
        messages.receive(sender, outputs_.select(range));
      } else {
        messages.receive(sender, range.size);
      }
    }
    if (to) {
      reduce_if_fresh(at.chunk, *to);
      messages.send(context_.member_on_rail(to->host, here_.index),
                    current(*to).select(range_of(at.chunk, here_.index, *to)));
    }
    if (from && (!to || to->first_part != from->first_part)) reduce_if_fresh(at.chunk, *from);
  }

  void finish(PipelineStep at, std::span<const Received> received) {
    const auto& [to, from, effect] = schedule_.steps[at.step];
    if (!from) return;
    if (!received.empty()) {
      reducer_.reduce(effect == Schedule::Effect::complete ? stages_.complete : stages_.combine,
                      range_of(at.chunk, here_.index, *from),
                      {context_.own_member(), current(*from)}, received);
    }
    if (effect == Schedule::Effect::combine || context_.layout().local_ranks.size() == 1) return;
    share_on_host(context_.local_group(), on_each_rail(at.chunk, *from, outputs_), Cache::use);
  }

  const CollectiveContext& context_;
  HostLayout::Position here_;
  DType dtype_;
  const BufferList& inputs_;
  const BufferList& outputs_;
  Stages stages_;
  Reducer reducer_;
  std::size_t rails_;
  Schedule schedule_;
  std::size_t chunk_bytes_;
};

/// Each member reduces one slice of a chunk from all inputs, in rank order, and sends the result to
/// all. That gives the same bits as on one host, but the network carries each rank's data.
void allreduce_in_rank_order(const CollectiveContext& context, DType dtype,
                             const Reduction& reduction, const BufferList& inputs,
                             const BufferList& outputs) {
  const std::size_t members = context.ranks().size();
  const std::size_t me = context.own_member();
  const std::size_t chunk_bytes =
      members * slot_size(context.fabric().network->capacity(), members);
  const auto slice_of = [&](PipelineStep at, std::size_t member) {
    return slice(inputs.part(at.chunk * chunk_bytes, chunk_bytes), member, members);
  };
  const auto post = [&](PipelineStep at, Messages& messages) {
    for (std::size_t member = 0; member < members; ++member) {
      if (member == me) continue;
      if (at.step == 0) {
        messages.receive(member, slice_of(at, me).size);
        messages.send(member, inputs.select(slice_of(at, member)));
      } else {
        messages.receive(member, outputs.select(slice_of(at, member)));
        messages.send(member, outputs.select(slice_of(at, me)));
      }
    }
  };
  Reducer reducer(dtype, outputs, context.joined_count());
  const auto finish = [&](PipelineStep at, std::span<const Received> received) {
    if (at.step == 0) reducer.reduce(reduction, slice_of(at, me), {me, inputs}, received);
  };
  run_pipeline(context, count_parts(inputs.size(), chunk_bytes), 2, post, finish);
}

}  // namespace

void network_allreduce(const CollectiveContext& context, DType dtype, const Reduction& reduction,
                       const BufferList& inputs, const BufferList& outputs) {
  if (!Stages::are_allowed(context, dtype, reduction)) {
    return allreduce_in_rank_order(context, dtype, reduction, inputs, outputs);
  }
  HierarchicalAllreduce(context, dtype, reduction, inputs, outputs).run();
}

}  // namespace roundel
