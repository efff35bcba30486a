#include "launcher/job/root_cause_finder.h"

#include <set>

namespace roundel::launcher {

void RootCauseFinder::record_failure(Rank rank, const std::string& description) {
  exits_.try_emplace(rank, description);
  if (!first_failure_) first_failure_ = rank;
}

std::optional<Cause> RootCauseFinder::result() const {
  if (!first_failure_) return std::nullopt;
  Rank rank = *first_failure_;
  for (std::set<Rank> visited; reports_.contains(rank) && visited.insert(rank).second;) {
    const net::PeerFailure& report = reports_.at(rank);
    if (!has_failed(report.about) && !reports_.contains(report.about)) {
      // The peer froze, or exited early with success. Only the report's message says which.
      const std::string exit_note = exits_.contains(report.about)
                                        ? concat("; rank ", report.about, " exited with status 0")
                                        : "";
      return Cause{concat(report.message, " (reported by rank ", rank, exit_note, ")"),
                   report.about};
    }
    rank = report.about;
  }
  if (!has_failed(rank)) rank = *first_failure_;
  return Cause{exits_.at(rank), rank};
}

bool RootCauseFinder::has_failed(Rank rank) const {
  return exits_.contains(rank) && !exits_.at(rank).empty();
}

}  // namespace roundel::launcher
