#pragma once

#include <optional>
#include <string>

#include "net/bootstrap/launch_info.h"
#include "net/event_loop.h"

// A rank that loses a peer often exits before that peer has. So it tells the launcher whom it lost,
// and the launcher can name the first cause rather than the first exit.
namespace roundel::net {

struct PeerFailure {
  Rank from = 0;
  Rank about = 0;
  std::string message;
};

/// Does nothing unless the launcher is roundelrun.
void report_peer_failure(const LaunchInfo& launch_info, Rank about, std::string_view message);

/// The agent's end.
class PeerFailureListener {
 public:
  PeerFailureListener(EventLoop& loop, std::string_view address, std::string token);

  /// The next complaint from a rank of the job, if one is waiting.
  std::optional<PeerFailure> take();

 private:
  std::string token_;
  WatchedFile socket_;
};

}  // namespace roundel::net
