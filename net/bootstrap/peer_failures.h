#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "net/bootstrap/launch_info.h"
#include "net/event_loop.h"

// A rank that loses a peer often exits before that peer does. It therefore reports the lost peer,
// so that the launcher can name the root cause and not just the first exit.
namespace roundel::net {

struct PeerFailure {
  Rank from = 0;
  Rank about = 0;
  /// Empty if the rank withdraws its earlier report.
  std::string message;
  static auto fields(auto& self) { return std::tie(self.from, self.about, self.message); }
};

/// Does nothing unless the launcher is roundelrun.
void report_peer_failure(const LaunchInfo& launch_info, Rank about, std::string_view message);
/// For a rank that has recovered from the failure that it reported.
inline void withdraw_peer_failure(const LaunchInfo& launch_info) {
  report_peer_failure(launch_info, launch_info.rank, "");
}

/// Receives the reports in the launcher's agent. It never blocks.
class PeerFailureListener {
 public:
  PeerFailureListener(EventLoop& loop, std::string_view address, std::string token);

  /// Returns the next authenticated report, if one has arrived.
  std::optional<PeerFailure> take();

 private:
  std::string token_;
  WatchedFile socket_;
};

}  // namespace roundel::net
