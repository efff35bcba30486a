#include "ops/collectives/context.h"

#include <map>

namespace roundel {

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
  const auto location_of = [&](Rank each) {
    return fabric.locations[static_cast<std::size_t>(each)];
  };
  std::map<Rank, std::size_t> host_indices;
  for (std::size_t member = 0; member < ranks_.size(); ++member) {
    const RankLocation location = location_of(ranks_[member]);
    const std::size_t host =
        host_indices.try_emplace(location.host, host_indices.size()).first->second;
    hosts_.resize(host_indices.size());
    positions_.push_back({.host = host, .index = hosts_[host].size()});
    hosts_[host].push_back(member);
    if (location.host == location_of(rank).host) local_ranks_.push_back(location.local_rank);
  }
}

RankGroup CollectiveContext::full_group() const {
  if (spans_hosts()) return {*fabric_.network, ranks_, me_, on_wait_};
  return {*fabric_.memory, hosts_.empty() ? ranks_ : std::span(local_ranks_), me_, on_wait_};
}

RankGroup CollectiveContext::local_group() const {
  return {*fabric_.memory, local_ranks_, positions_[me_].index, on_wait_};
}

}  // namespace roundel
