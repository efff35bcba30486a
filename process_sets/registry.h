#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "process_sets/process_set.h"

namespace roundel {

/// The job's process sets. Each rank has a copy and applies the same changes in the same order, so
/// all copies assign the same ids. A group is known only to its members and to the coordinator,
/// which assigns its id. Not thread-safe.
class SetRegistry {
 public:
  /// Starts with the global set.
  explicit SetRegistry(Rank world_size);

  /// Sorts `ranks`. Throws if the list is empty, or if a rank is repeated or not in the job.
  [[nodiscard]] std::vector<Rank> normalize(std::vector<Rank> ranks) const;

  /// Registers a set under the lowest free public id. Throws if a set has the same ranks.
  SharedSet add(std::vector<Rank> ranks);
  /// Throws if no set has these ranks, or if that set is the global set.
  SharedSet remove(const std::vector<Rank>& ranks);

  /// Returns an id that no group has had, for a group of this size.
  SetId take_group_id(std::size_t size);
  /// Throws unless `id`, which comes from a message, is of the kind that `take_group_id` returns.
  SharedSet add_group(SetId id, std::vector<Rank> ranks);
  void remove_group(SetId id) { by_id_.erase(id); }

  /// Null if the set has been removed.
  [[nodiscard]] SharedSet find(SetId id) const;
  /// Throws if no set has this id.
  [[nodiscard]] SharedSet at(std::int32_t public_id) const;
  /// Null if no set has exactly these ranks, which must be sorted. Groups do not count.
  [[nodiscard]] SharedSet with_ranks(const std::vector<Rank>& ranks) const;

 private:
  Rank world_size_;
  std::uint32_t sets_added_ = 0;
  std::uint32_t groups_added_ = 0;
  std::map<SetId, SharedSet> by_id_;
  /// Null where an id is free.
  std::vector<SharedSet> by_public_id_;
};

}  // namespace roundel
