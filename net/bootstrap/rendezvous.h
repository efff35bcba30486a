#pragma once

#include <cstdint>
#include <vector>

#include "net/bootstrap/handshake.h"
#include "net/bootstrap/launch_info.h"
#include "net/bootstrap/rank_connections.h"

namespace roundel::net {

struct RendezvousOptions {
  LaunchInfo launch_info;
  PeerInfo own_info;
  /// The network interfaces that the job may use. Empty allows all.
  std::vector<std::string> interfaces;
  /// Applies to each step of the bootstrap separately.
  Timeout timeout;
  /// May throw to cancel the bootstrap.
  WaitCallback on_wait;
  /// All ranks adopt rank 0's value.
  std::uint32_t generation = 0;
  /// Optional. Without it, rank 0 listens at `launch_info.address`.
  File listener;
};

struct RendezvousResult {
  Welcome welcome;
  /// Empty except on rank 0.
  std::vector<PeerInfo> peers;
};

/// Returns once all ranks have connected to rank 0, or throws and names the missing ranks. Rank 0
/// gets a connection to every other rank, and the others get one to rank 0.
///
/// Rank 0 stops listening before it answers, so a rank that quickly calls init again cannot reach
/// the old job.
RendezvousResult rendezvous(EventLoop& loop, RendezvousOptions& options,
                            RankConnections& connections);

}  // namespace roundel::net
