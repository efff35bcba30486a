#include "launcher/job/root_cause_finder.h"

#include <set>

namespace roundel::launcher {

void RootCauseFinder::record_failure(Rank rank, const std::string& account) {
  fates_.try_emplace(rank, account);
  if (!first_failure_) first_failure_ = rank;
}

std::optional<Cause> RootCauseFinder::finding() const {
  if (!first_failure_) return std::nullopt;
  Rank rank = *first_failure_;
  for (std::set<Rank> asked; complaints_.contains(rank) && asked.insert(rank).second;) {
    const Blame& complaint = complaints_.at(rank);
    if (!has_failed(complaint.about) && !complaints_.contains(complaint.about)) {
      // It froze, or left too early but with success. Only the complaint says which.
      const std::string fate = fates_.contains(complaint.about)
                                   ? concat("; rank ", complaint.about, " exited with status 0")
                                   : "";
      return Cause{concat(complaint.message, " (reported by rank ", rank, fate, ")"),
                   complaint.about};
    }
    rank = complaint.about;
  }
  if (!has_failed(rank)) rank = *first_failure_;
  return Cause{fates_.at(rank), rank};
}

bool RootCauseFinder::has_failed(Rank rank) const {
  return fates_.contains(rank) && !fates_.at(rank).empty();
}

}  // namespace roundel::launcher
