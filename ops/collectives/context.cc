#include "ops/collectives/context.h"

#include <algorithm>
#include <map>

namespace roundel {

HostLayout::HostLayout(std::span<const RankLocation> locations, std::span<const Rank> ranks,
                       Rank own_rank) {
  const Rank own_host = locations[static_cast<std::size_t>(own_rank)].host;
  std::map<Rank, std::size_t> host_indices;
  for (std::size_t member = 0; member < ranks.size(); ++member) {
    const RankLocation location = locations[static_cast<std::size_t>(ranks[member])];
    const std::size_t host =
        host_indices.try_emplace(location.host, host_indices.size()).first->second;
    hosts.resize(host_indices.size());
    positions.push_back({.host = host, .index = hosts[host].size()});
    hosts[host].push_back(member);
    if (location.host == own_host) local_ranks.push_back(location.local_rank);
  }
  const auto [smallest, largest] =
      std::ranges::minmax_element(hosts, {}, &std::vector<std::size_t>::size);
  min_per_host = smallest->size();
  max_per_host = largest->size();
}

CollectiveContext::CollectiveContext(const Fabric& fabric, const ProcessSet& set,
                                     std::span<const Rank> joined, Rank rank,
                                     const WaitCallback& on_wait)
    : fabric_(fabric), set_(set), ranks_(set.ranks), on_wait_(on_wait) {
  if (!joined.empty()) {
    std::ranges::set_difference(set.ranks, joined, std::back_inserter(active_));
    ranks_ = active_;
  }
  me_ = member_of(rank);
  if (!fabric.network) return;
  const bool is_global = ranks_.size() == fabric.locations.size();
  layout_ =
      is_global ? &fabric.global_layout : &own_layout_.emplace(fabric.locations, ranks_, rank);
}

RankGroup CollectiveContext::local_group() const {
  if (layout_ == nullptr) return {*fabric_.memory, ranks_, me_, on_wait_};
  return {*fabric_.memory, layout_->local_ranks, position().index, on_wait_};
}

}  // namespace roundel
