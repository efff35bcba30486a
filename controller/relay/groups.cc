#include "controller/relay/groups.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

namespace roundel {

std::vector<Party> form_parties(const Topology& topology, std::size_t least_ranks) {
  std::map<std::string_view, Party> by_host;
  for (const Rank rank : ranks_below(topology.size())) {
    Party& party = by_host[topology.host(rank)];
    if (rank != kCoordinatorRank) party.push_back(rank);
  }
  if (least_ranks == 0 || std::cmp_less(topology.size(), least_ranks) || by_host.size() == 1)
    return {};
  std::vector<Party> parties;
  for (auto& [host, party] : by_host) {
    if (party.size() > 1) parties.push_back(std::move(party));
  }
  return parties;
}

Party party_of(Rank rank, const std::vector<Party>& parties) {
  const auto has_it = [=](const Party& party) { return std::ranges::binary_search(party, rank); };
  const auto found = std::ranges::find_if(parties, has_it);
  return found != parties.end() ? *found : Party();
}

}  // namespace roundel
