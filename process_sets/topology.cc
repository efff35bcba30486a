#include "process_sets/topology.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "base/text.h"

namespace roundel {

Topology::Topology(std::vector<std::string> host_of_rank) {
  std::map<std::string, Rank> local_sizes;
  std::map<Rank, Rank> cross_sizes;
  std::vector<RankInfo> ranks;
  ranks.reserve(host_of_rank.size());
  for (std::string& host : host_of_rank) {
    const Rank local_rank = local_sizes[host]++;
    ranks.push_back({.host = std::move(host),
                     .placement = {.rank = static_cast<Rank>(ranks.size()),
                                   .local_rank = local_rank,
                                   .cross_rank = cross_sizes[local_rank]++}});
  }
  for (auto& [host, placement] : ranks) {
    placement.size = static_cast<Rank>(ranks.size());
    placement.local_size = local_sizes.at(host);
    placement.cross_size = cross_sizes.at(placement.local_rank);
    // Only then does every host have every local rank.
    placement.homogeneous = local_sizes.size() * cross_sizes.size() == ranks.size();
  }
  ranks_ = std::make_shared<const std::vector<RankInfo>>(std::move(ranks));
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
