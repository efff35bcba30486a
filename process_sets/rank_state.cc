#include "process_sets/rank_state.h"

#include <algorithm>
#include <span>

#include "base/text.h"

namespace roundel {
namespace {

constexpr std::size_t kProcessesShown = 8;

std::string paragraph_of(const RankState& state) {
  std::string text =
      concat("\nlast finished: ", state.last_finished.empty() ? "nothing" : state.last_finished);
  if (!state.unfinished.empty()) text += concat("\nwaits for: ", state.unfinished);
  if (!state.stacks.empty()) text += concat("\n", trimmed(state.stacks));
  return replaced(text, "\n", "\n    ");
}

/// "ranks 1-2 (node1 pid 40, node2 pid 77)"
std::string heading_of(const Topology& topology, const std::map<Rank, RankState>& states,
                       std::span<const Rank> ranks) {
  std::vector<std::string> processes;
  for (const Rank rank : ranks.first(std::min(ranks.size(), kProcessesShown))) {
    processes.push_back(concat(topology.host(rank), " pid ", states.at(rank).pid));
  }
  if (ranks.size() > kProcessesShown) processes.emplace_back("...");
  return concat(ranks.size() == 1 ? concat("rank ", ranks.front()) : topology.name(ranks), " (",
                join(processes, ", "), ")");
}

}  // namespace

std::string describe_states(const Topology& topology, const std::map<Rank, RankState>& states,
                            std::size_t max_paragraphs) {
  std::map<std::string, std::vector<Rank>> ranks_by_paragraph;
  for (const auto& [rank, state] : states) ranks_by_paragraph[paragraph_of(state)].push_back(rank);
  std::vector<std::pair<std::string, std::vector<Rank>>> groups(ranks_by_paragraph.begin(),
                                                                ranks_by_paragraph.end());
  std::ranges::sort(groups, {}, [](const auto& group) {
    return std::pair(group.second.size(), group.second.front());
  });

  std::string text;
  std::size_t ranks_left = states.size();
  for (const auto& [paragraph, ranks] :
       std::span(groups).first(std::min(groups.size(), max_paragraphs))) {
    text += concat("\n  ", heading_of(topology, states, ranks), ":", paragraph);
    ranks_left -= ranks.size();
  }
  if (ranks_left != 0) text += concat("\n  and ", ranks_left, " more in other states");
  return text;
}

}  // namespace roundel
