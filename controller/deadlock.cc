#include "controller/deadlock.h"

#include <algorithm>
#include <set>

namespace roundel {
namespace {

struct Wait {
  const Entry* entry;
  std::vector<Rank> blocked;
  std::vector<Rank> missing;
};

bool overlap(const std::vector<Rank>& ranks, const std::set<Rank>& others) {
  return std::ranges::any_of(ranks, [&](Rank rank) { return others.contains(rank); });
}

/// A receive from any rank needs only one of the missing ranks, and other operations need all.
bool depends_on(const Wait& wait, const std::set<Rank>& ranks) {
  if (!wait.entry->descriptor()->is_from_any_rank()) return overlap(wait.missing, ranks);
  return std::ranges::includes(ranks, wait.missing);
}

/// Returns the largest group of candidates in which every wait needs another rank of the group.
std::set<Rank> stuck_ranks(const std::vector<Wait>& waits,
                           const std::function<bool(Rank)>& is_candidate) {
  std::set<Rank> stuck;
  for (const Wait& wait : waits) {
    std::ranges::copy_if(wait.blocked, std::inserter(stuck, stuck.end()), is_candidate);
  }
  for (std::size_t before = 0; before != stuck.size();) {
    before = stuck.size();
    for (const Wait& wait : waits) {
      if (depends_on(wait, stuck)) continue;
      for (const Rank rank : wait.blocked) stuck.erase(rank);
    }
  }
  return stuck;
}

const char* remedy_for(const std::vector<SharedDescriptor>& operations) {
  const auto has = [&](Kind kind) {
    return std::ranges::count(operations, kind, &Descriptor::kind) != 0;
  };
  if (has(Kind::send_recv)) {
    return "A send waits for a recv of the same name or tag: have one rank receive first, or use "
           "send_async or isend";
  }
  if (has(Kind::add_group))
    return "All members must create a group, with the same ranks and in the same order as other "
           "groups";
  if (has(Kind::barrier)) {
    return "A rank that runs out of data first should call join(), or be in DDP's join block";
  }
  return "Blocking calls must have the same names and order on all ranks";
}

}  // namespace

std::optional<Deadlock> find_deadlock(std::span<Entry* const> open_entries,
                                      const std::function<bool(Rank)>& is_overdue,
                                      const Topology& topology) {
  std::vector<Wait> waits;
  for (const Entry* entry : open_entries) {
    if (auto blocked = entry->blocked(); !blocked.empty()) {
      waits.push_back({.entry = entry, .blocked = std::move(blocked), .missing = entry->missing()});
    }
  }
  if (stuck_ranks(waits, is_overdue).empty()) return std::nullopt;

  // Also fail the ranks that blocked later and are not overdue yet. Otherwise they would deadlock
  // again with the ranks that are about to move on.
  std::set<Rank> caught = stuck_ranks(waits, [](Rank) { return true; });
  std::erase_if(waits, [&](const Wait& wait) { return !overlap(wait.blocked, caught); });
  std::vector<SharedDescriptor> operations;
  std::vector<std::string> descriptions;
  for (const auto& [entry, blocked, missing] : waits) {
    operations.push_back(entry->descriptor());
    descriptions.push_back(concat(topology.name(blocked), blocked.size() == 1 ? " waits" : " wait",
                                  " in ", operations.back()->label(), " for ",
                                  topology.name(missing)));
    caught.insert(blocked.begin(), blocked.end());
  }
  const char* const remedy = remedy_for(operations);
  return Deadlock{.operations = std::move(operations),
                  .error = {ErrorCode::deadlock,
                            concat("deadlock: ", join(descriptions, "; "), ". ", remedy),
                            {caught.begin(), caught.end()}}};
}

}  // namespace roundel
