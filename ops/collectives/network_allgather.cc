#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <vector>

#include "ops/collectives/between_hosts.h"
#include "ops/collectives/messages.h"
#include "ops/collectives/on_host.h"

namespace roundel {
namespace {

/// The data of a host's i-th member travels on rail i, and the rail's member on each host shares it
/// through shared memory. So each link carries at most one copy of it. There are two patterns:
///
/// - In the ring, a host passes to the next what it has received in the step before. With a single
///   sender, this is a pipelined chain.
/// - In Bruck's algorithm, step k passes all that a host has to the one 2^k ahead. That takes only
///   log2(hosts) steps. With a single sender, this is a binomial tree.
class HierarchicalAllgather {
 public:
  HierarchicalAllgather(const CollectiveContext& context, const GatherBuffers& buffers)
      : context_(context),
        layout_(context.layout()),
        here_(context.position()),
        buffers_(buffers),
        bytes_(max_size(buffers.outputs)) {
    const std::size_t hosts = layout_.hosts.size();
    const auto levels = static_cast<std::size_t>(std::bit_width(hosts - 1));
    // The most chunks that a member sends in one step of the ring and of Bruck's algorithm.
    const bool is_broadcast = buffers.senders == 1;
    const std::size_t in_ring =
        is_broadcast ? 1 : count_parts(layout_.max_per_host, layout_.min_per_host);
    const std::size_t in_bruck = is_broadcast ? 1 : in_ring * (hosts / 2);
    const std::size_t chunks = count_parts(bytes_, chunk_bytes_for(in_bruck));
    // In a tree, the root sends each chunk `levels` times. A chain needs time to fill instead.
    if (chunks * levels <= chunks + (is_broadcast ? hosts - 2 : levels - 1)) {
      chunk_bytes_ = chunk_bytes_for(in_bruck);
      for (std::size_t distance = 1; distance < hosts; distance *= 2) {
        steps_.push_back({distance, 0, std::min(distance, hosts - distance)});
      }
    } else {
      chunk_bytes_ = chunk_bytes_for(in_ring);
      for (std::size_t step = 0; step + 1 < hosts; ++step) steps_.push_back({1, step, 1});
    }
  }

  void run() {
    run_pipeline(
        context_, count_parts(bytes_, chunk_bytes_), steps_.size(),
        [this](PipelineStep at, Messages& messages) { post(at, messages); },
        [this](PipelineStep at, std::span<const Received>) { finish(at); });
  }

 private:
  /// A host sends the data of `count` hosts, from `first` behind it, to the host `distance` ahead.
  struct Step {
    std::size_t distance;
    std::size_t first;
    std::size_t count;
  };

  struct Lane {
    /// For each member, where its current chunk is on this rank.
    std::vector<BufferList> chunks;
    /// Stands in for outputs that could not be allocated, since other hosts still need their data.
    std::deque<Scratch> scratch;
  };

  [[nodiscard]] std::size_t chunk_bytes_for(std::size_t chunks_per_step) const {
    return std::max(slot_size(message_bytes(context_), chunks_per_step), kCacheLine);
  }

  [[nodiscard]] std::size_t host_behind(std::size_t distance) const {
    const std::size_t hosts = layout_.hosts.size();
    return (here_.host + hosts - distance) % hosts;
  }

  /// Calls `visit(rail, chunk)` for each non-empty chunk of `count` hosts, from `first` behind.
  template <typename Visit>
  void for_each_chunk(const Lane& lane, std::size_t first, std::size_t count, Visit visit) const {
    for (std::size_t distance = first; distance < first + count; ++distance) {
      for (const std::size_t member : layout_.hosts[host_behind(distance)]) {
        const BufferList& chunk = lane.chunks[member];
        if (chunk.size() != 0) visit(layout_.positions[member].index, chunk);
      }
    }
  }

  /// Joins those chunks into one message for each rail that this member serves.
  [[nodiscard]] std::vector<BufferList> by_rail(const Lane& lane, std::size_t first,
                                                std::size_t count) const {
    std::vector<BufferList> rails(layout_.max_per_host);
    for_each_chunk(lane, first, count, [&](std::size_t rail, const BufferList& chunk) {
      if (owner_of(rail) == here_.index) rails[rail].append(chunk, chunk.whole());
    });
    return rails;
  }

  [[nodiscard]] std::size_t owner_of(std::size_t rail) const {
    return rail % layout_.local_ranks.size();
  }

  void begin_chunk(Lane& lane, std::size_t chunk) const {
    lane.scratch.clear();
    lane.chunks.assign(buffers_.outputs.size(), {});
    for (std::size_t member = 0; member < lane.chunks.size(); ++member) {
      const BufferList& all =
          member == context_.own_member() ? buffers_.inputs : buffers_.outputs[member];
      const auto add = [&](const TensorView& view, Range range, std::size_t /*done*/) {
        if (view.data() != nullptr) return lane.chunks[member].append(view, range);
        lane.chunks[member].append(lane.scratch.emplace_back(range.size).view(), {0, range.size});
      };
      all.for_each(all.part(chunk * chunk_bytes_, chunk_bytes_), add);
    }
  }

  void share(const Lane& lane, std::size_t first, std::size_t count) const {
    if (layout_.local_ranks.size() == 1) return;
    std::vector<OwnedPart> parts;
    for_each_chunk(lane, first, count, [&](std::size_t rail, const BufferList& chunk) {
      parts.push_back({owner_of(rail), chunk, chunk});
    });
    share_on_host(context_.local_group(), parts, buffers_.cache);
  }

  void post(PipelineStep at, Messages& messages) {
    Lane& lane = lanes_.at(at.lane());
    if (at.step == 0) begin_chunk(lane, at.chunk);
    const auto [distance, first, count] = steps_[at.step];
    const std::size_t ahead = (here_.host + distance) % layout_.hosts.size();
    std::vector<BufferList> incoming = by_rail(lane, first + distance, count);
    const std::vector<BufferList> outgoing = by_rail(lane, first, count);
    for (std::size_t rail = 0; rail < incoming.size(); ++rail) {
      messages.receive(context_.member_on_rail(host_behind(distance), rail),
                       std::move(incoming[rail]));
      messages.send(context_.member_on_rail(ahead, rail), outgoing[rail]);
    }
    if (at.step != 0) return;
    share(lane, 0, 1);
    const BufferList& own = buffers_.outputs[context_.own_member()];
    own.select(own.part(at.chunk * chunk_bytes_, chunk_bytes_))
        .write(lane.chunks[context_.own_member()], buffers_.cache);
  }

  void finish(PipelineStep at) const {
    const auto [distance, first, count] = steps_[at.step];
    share(lanes_.at(at.lane()), first + distance, count);
  }

  const CollectiveContext& context_;
  const HostLayout& layout_;
  HostLayout::Position here_;
  const GatherBuffers& buffers_;
  /// The size of the largest sender's data.
  std::size_t bytes_;
  std::size_t chunk_bytes_ = 0;
  std::vector<Step> steps_;
  std::array<Lane, 2> lanes_;
};

}  // namespace

void network_allgatherv(const CollectiveContext& context, const GatherBuffers& buffers) {
  HierarchicalAllgather(context, buffers).run();
}

}  // namespace roundel
