#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <vector>

#include "base/ids.h"
#include "base/time.h"

namespace roundel {

/// What the coordinator knows of each group besides its members. Not thread-safe.
class GroupStates {
 public:
  /// Returns how many members have exited the group so far.
  std::size_t record_exit(SetId group, Rank rank) {
    std::vector<Rank>& exited = states_[group].exited;
    exited.push_back(rank);
    return exited.size();
  }

  void extend_deadline(SetId group, Duration deadline) {
    Duration& known = states_[group].deadline;
    known = std::max(known, deadline);
  }

  void remove(SetId group) { states_.erase(group); }

  /// The members that have destroyed the group, in that order.
  [[nodiscard]] std::span<const Rank> exited(SetId set) const {
    const auto found = states_.find(set);
    return found == states_.end() ? std::span<const Rank>() : found->second.exited;
  }

  /// A deadline of the job, as it applies to the operations of a set.
  [[nodiscard]] Timeout deadline(SetId set, Timeout of_job) const {
    const auto found = states_.find(set);
    return of_job && found != states_.end() ? std::max(*of_job, found->second.deadline) : of_job;
  }

 private:
  struct State {
    std::vector<Rank> exited;
    Duration deadline{};
  };

  std::map<SetId, State> states_;
};

}  // namespace roundel
