#include "process_sets/topology.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "base/text.h"

namespace roundel {

Placement Topology::place(Rank rank) const {
  std::map<std::string_view, Rank> ranks_on;
  std::vector<Rank> local_ranks;
  local_ranks.reserve(hosts_->size());
  for (const std::string& each : *hosts_) local_ranks.push_back(ranks_on[each]++);

  const Rank local_rank = local_ranks.at(static_cast<std::size_t>(rank));
  const Rank local_size = ranks_on[host(rank)];
  const auto counterparts_below = [&](Rank end) {
    return static_cast<Rank>(
        std::count(local_ranks.begin(), local_ranks.begin() + end, local_rank));
  };
  return {.rank = rank,
          .size = size(),
          .local_rank = local_rank,
          .local_size = local_size,
          .cross_rank = counterparts_below(rank),
          .cross_size = counterparts_below(size()),
          .homogeneous = std::ranges::all_of(
              ranks_on, [&](const auto& host) { return host.second == local_size; })};
}

std::string Topology::name(Rank rank) const {
  return concat("rank ", rank, " (", host(rank), ")");
}

std::string Topology::name(std::span<const Rank> ranks) const {
  if (ranks.size() == 1) return name(ranks.front());
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? to_text(ranks[first]) : concat(ranks[first], "-", ranks[last]));
  }
  return concat("ranks ", join(runs, ", "));
}

Topology::Dissent Topology::who_gave_what(std::span<const Rank> ranks,
                                          std::span<const std::string> values) const {
  struct Camp {
    std::string_view value;
    std::vector<Rank> ranks;
  };
  std::vector<Camp> camps;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    auto camp = std::ranges::find(camps, values[i], &Camp::value);
    if (camp == camps.end()) camp = camps.insert(camp, Camp{.value = values[i], .ranks = {}});
    camp->ranks.push_back(ranks[i]);
  }

  const auto strength = [](const Camp& camp) { return camp.ranks.size(); };
  const std::size_t largest = strength(*std::ranges::max_element(camps, {}, strength));
  const bool tie = std::ranges::count(camps, largest, strength) > 1;
  std::vector<std::string> accounts;
  std::vector<Rank> dissenters;
  for (const Camp& camp : camps) {
    accounts.push_back(concat(name(camp.ranks), " gave ", camp.value));
    if (tie || strength(camp) < largest) {
      dissenters.insert(dissenters.end(), camp.ranks.begin(), camp.ranks.end());
    }
  }
  std::ranges::sort(dissenters);
  return {.account = join(accounts, ", "), .ranks = std::move(dissenters)};
}

}  // namespace roundel
