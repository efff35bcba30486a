#include "process_sets/registry.h"

#include <utility>

#include "base/error.h"

namespace roundel {

SetRegistry::SetRegistry(Rank world_size) : world_size_(world_size) {
  add(ranks_below(world_size));
}

std::vector<Rank> SetRegistry::normalize(std::vector<Rank> ranks) const {
  if (ranks.empty()) throw invalid_argument("a process set needs at least one rank");
  std::ranges::sort(ranks);
  for (const Rank rank : {ranks.front(), ranks.back()}) {
    if (rank < 0 || rank >= world_size_) {
      throw invalid_argument("process set ", bracketed(ranks), " has rank ", rank,
                             ", but the job's ranks are 0 to ", world_size_ - 1);
    }
  }
  if (const auto repeat = std::ranges::adjacent_find(ranks); repeat != ranks.end()) {
    throw invalid_argument("process set ", bracketed(ranks), " has rank ", *repeat, " twice");
  }
  return ranks;
}

SharedSet SetRegistry::add(std::vector<Rank> ranks) {
  ranks = normalize(std::move(ranks));
  if (const SharedSet existing = with_ranks(ranks)) {
    throw invalid_argument("ranks ", bracketed(ranks), " are already process set ",
                           existing->public_id);
  }
  auto slot = std::ranges::find(by_public_id_, SharedSet());
  if (slot == by_public_id_.end()) slot = by_public_id_.emplace(slot);
  const SetId id =
      make_set_id(sets_added_++, {.has_all_ranks = std::cmp_equal(ranks.size(), world_size_)});
  *slot = std::make_shared<const ProcessSet>(
      ProcessSet{.id = id,
                 .public_id = static_cast<std::int32_t>(slot - by_public_id_.begin()),
                 .ranks = std::move(ranks)});
  by_id_.emplace((*slot)->id, *slot);
  return *slot;
}

SharedSet SetRegistry::remove(const std::vector<Rank>& ranks) {
  SharedSet set = with_ranks(ranks);
  if (!set) throw invalid_argument("ranks ", bracketed(ranks), " are not a process set");
  if (set->id == SetId::world) throw invalid_argument("the global process set cannot be removed");
  by_id_.erase(set->id);
  by_public_id_[static_cast<std::size_t>(set->public_id)] = nullptr;
  return set;
}

SetId SetRegistry::take_group_id(std::size_t size) {
  const SetId id = make_set_id(
      groups_added_, {.is_group = true, .has_all_ranks = std::cmp_equal(size, world_size_)});
  if (id >= SetId{kFirstGroupId}) throw invalid_argument("the job has had too many groups");
  ++groups_added_;
  return id;
}

SharedSet SetRegistry::add_group(SetId id, std::vector<Rank> ranks) {
  if (!is_group(id)) throw invalid_argument("a group has the id of a process set");
  return by_id_[id] = std::make_shared<const ProcessSet>(
             ProcessSet{.id = id,
                        .public_id = kFirstGroupId | static_cast<std::int32_t>(id),
                        .ranks = normalize(std::move(ranks))});
}

SharedSet SetRegistry::find(SetId id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

SharedSet SetRegistry::at(std::int32_t public_id) const {
  if (public_id >= kFirstGroupId) {
    SharedSet group = find(static_cast<SetId>(public_id - kFirstGroupId));
    if (group && group->public_id == public_id) return group;
    throw invalid_argument("its group has been destroyed");
  }
  const auto index = static_cast<std::size_t>(public_id);
  if (index < by_public_id_.size() && by_public_id_[index]) return by_public_id_[index];
  throw invalid_argument("no process set has id ", public_id);
}

SharedSet SetRegistry::with_ranks(const std::vector<Rank>& ranks) const {
  for (const auto& [id, set] : by_id_) {
    if (!is_group(id) && set->ranks == ranks) return set;
  }
  return nullptr;
}

}  // namespace roundel
