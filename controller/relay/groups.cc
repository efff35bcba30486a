#include "controller/relay/groups.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

namespace roundel {

std::vector<RelayGroup> form_relay_groups(const Topology& topology, std::size_t min_ranks) {
  std::map<std::string_view, RelayGroup> by_host;
  for (const Rank rank : ranks_below(topology.size())) {
    RelayGroup& group = by_host[topology.host(rank)];
    if (rank != kCoordinatorRank) group.push_back(rank);
  }
  if (min_ranks == 0 || std::cmp_less(topology.size(), min_ranks) || by_host.size() == 1) return {};
  std::vector<RelayGroup> relay_groups;
  for (auto& [host, group] : by_host) {
    if (group.size() > 1) relay_groups.push_back(std::move(group));
  }
  return relay_groups;
}

RelayGroup relay_group_of(Rank rank, const std::vector<RelayGroup>& relay_groups) {
  for (const RelayGroup& group : relay_groups) {
    if (std::ranges::binary_search(group, rank)) return group;
  }
  return {};
}

}  // namespace roundel
