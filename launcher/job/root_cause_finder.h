#pragma once

#include <map>
#include <optional>
#include <string>

#include "launcher/common/protocol.h"

namespace roundel::launcher {

/// Why a job has ended early.
struct Cause {
  std::string message;
  /// The rank at fault, if it is one rank's.
  std::optional<Rank> rank;
};

/// Works out why a job failed. The first rank to exit may only have lost a peer, so its complaint
/// is followed back to a rank that blames nobody.
class RootCauseFinder {
 public:
  void hear(const Blame& complaint) { complaints_.try_emplace(complaint.from, complaint); }
  /// Only for ranks that ended by themselves, before the launcher began to end them.
  void record_success(Rank rank) { fates_.try_emplace(rank); }
  void record_failure(Rank rank, const std::string& account);

  /// Nothing if no rank has failed.
  [[nodiscard]] std::optional<Cause> finding() const;

 private:
  [[nodiscard]] bool has_failed(Rank rank) const;

  std::map<Rank, Blame> complaints_;
  /// Empty for success.
  std::map<Rank, std::string> fates_;
  std::optional<Rank> first_failure_;
};

}  // namespace roundel::launcher
