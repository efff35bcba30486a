#include "ops/collectives/context.h"

#include <map>

namespace roundel {

CollectiveContext::CollectiveContext(const Fabric& fabric, const ProcessSet& set,
                                     std::span<const Rank> joined, Rank rank,
                                     const WaitCallback& on_wait)
    : fabric_(fabric), set_(set), ranks_(set.ranks), on_wait_(on_wait) {
  if (!joined.empty()) {
    std::ranges::set_difference(set.ranks, joined, std::back_inserter(present_));
    ranks_ = present_;
  }
  me_ = member_of(rank);
  if (!fabric.network) return;
  const auto seat_of = [&](Rank each) { return fabric.locations[static_cast<std::size_t>(each)]; };
  std::map<Rank, std::size_t> numbers;
  for (std::size_t member = 0; member < ranks_.size(); ++member) {
    const RankLocation location = seat_of(ranks_[member]);
    const std::size_t host = numbers.try_emplace(location.host, numbers.size()).first->second;
    hosts_.resize(numbers.size());
    places_.push_back({.host = host, .index = hosts_[host].size()});
    hosts_[host].push_back(member);
    if (location.host == seat_of(rank).host) local_ranks_.push_back(location.local_rank);
  }
}

Team CollectiveContext::everyone() const {
  if (spans_hosts()) return {*fabric_.network, ranks_, me_, on_wait_};
  return {*fabric_.memory, hosts_.empty() ? ranks_ : std::span(local_ranks_), me_, on_wait_};
}

Team CollectiveContext::neighbours() const {
  return {*fabric_.memory, local_ranks_, places_[me_].index, on_wait_};
}

}  // namespace roundel
