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
  const auto cross_peers_below = [&](Rank end) {
    return static_cast<Rank>(
        std::count(local_ranks.begin(), local_ranks.begin() + end, local_rank));
  };
  return {.rank = rank,
          .size = size(),
          .local_rank = local_rank,
          .local_size = local_size,
          .cross_rank = cross_peers_below(rank),
          .cross_size = cross_peers_below(size()),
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

Topology::Mismatch Topology::describe_mismatch(std::span<const Rank> ranks,
                                               std::span<const std::string> values) const {
  struct ValueGroup {
    std::string_view value;
    std::vector<Rank> ranks;
  };
  std::vector<ValueGroup> groups;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    auto group = std::ranges::find(groups, values[i], &ValueGroup::value);
    if (group == groups.end())
      group = groups.insert(group, ValueGroup{.value = values[i], .ranks = {}});
    group->ranks.push_back(ranks[i]);
  }

  const auto size_of_group = [](const ValueGroup& group) { return group.ranks.size(); };
  const std::size_t largest = size_of_group(*std::ranges::max_element(groups, {}, size_of_group));
  const bool tie = std::ranges::count(groups, largest, size_of_group) > 1;
  std::vector<std::string> descriptions;
  std::vector<Rank> blamed;
  for (const ValueGroup& group : groups) {
    descriptions.push_back(concat(name(group.ranks), " gave ", group.value));
    if (tie || size_of_group(group) < largest) {
      blamed.insert(blamed.end(), group.ranks.begin(), group.ranks.end());
    }
  }
  std::ranges::sort(blamed);
  return {.description = join(descriptions, ", "), .ranks = std::move(blamed)};
}

}  // namespace roundel
