#pragma once

#include <map>
#include <optional>
#include <string>

#include "launcher/common/protocol.h"

namespace roundel::launcher {

/// Why a job has ended early.
struct Cause {
  std::string message;
  /// The rank at fault, if there is one.
  std::optional<Rank> rank;
};

/// Works out why a job failed. The first rank to exit may only have lost a peer, so this follows
/// the peer failure reports back to a rank that reported none.
class RootCauseFinder {
 public:
  void record_peer_failure(const net::PeerFailure& report) {
    reports_.try_emplace(report.from, report);
  }
  /// Both are only for ranks that exited before the launcher began to stop the job.
  void record_success(Rank rank) { exits_.try_emplace(rank); }
  void record_failure(Rank rank, const std::string& description);

  /// Nothing if no rank has failed.
  [[nodiscard]] std::optional<Cause> result() const;

 private:
  [[nodiscard]] bool has_failed(Rank rank) const;

  std::map<Rank, net::PeerFailure> reports_;
  /// How each rank ended, or an empty string for success.
  std::map<Rank, std::string> exits_;
  std::optional<Rank> first_failure_;
};

}  // namespace roundel::launcher
