#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "base/time.h"
#include "net/bootstrap/handshake.h"
#include "net/bootstrap/launch_info.h"
#include "net/connection.h"

namespace roundel::net {

/// What one rank brings to the rendezvous.
struct Attendance {
  LaunchInfo launch_info;
  PeerInfo introduction;
  /// For each step of the way.
  Timeout timeout;
  /// May throw to give up.
  WaitCallback on_wait;
  /// Rank 0's is handed to all.
  std::uint32_t generation = 0;
  /// If rank 0 has none, it opens one at the invitation's address.
  File listener;
};

/// What all ranks take away from it.
struct Assembly {
  std::vector<PeerInfo> ranks;
  std::uint32_t generation = 0;
  /// Rank 0 has one to every other rank, and the others have one to rank 0.
  std::map<Rank, Connection> lines;
};

/// Returns once all ranks have connected to rank 0, or throws, naming those that have not.
///
/// Rank 0 stops listening before it answers. So a running job has nothing to connect to, and a
/// rank that is quick to initialise again cannot reach the old job.
Assembly assemble(EventLoop& loop, Attendance& attendance);

}  // namespace roundel::net
