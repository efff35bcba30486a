#pragma once

#include <map>
#include <vector>

#include "base/settings.h"
#include "net/socket.h"
#include "ops/transport/tcp/stream.h"
#include "ops/transport/transport.h"
#include "process_sets/topology.h"

namespace roundel {

/// Moves data over one TCP connection for each pair of ranks. It has no thread of its own: the
/// thread that runs the collective does the I/O.
class TcpTransport final : public Transport {
 public:
  /// `links` has a connection to every other rank. A wait polls for `spin` before it sleeps.
  TcpTransport(std::vector<net::Link> links, Topology topology, const Settings& settings,
               Duration spin);

  std::byte* begin_round(const WaitCallback& on_wait) override;
  void post(std::span<const Transfer> sends, std::span<Transfer> receives) override;
  void await(std::span<Transfer> receives, const WaitCallback& on_wait) override;
  void interrupt() override;
  void rewind() override;

 private:
  /// Returns the stream to `peer`, and marks it as active in this round.
  tcp::Stream& activate(Rank peer);
  /// Sends and receives without blocking. Returns whether the round is complete.
  bool advance();
  void check_connections(Duration waited);

  Topology topology_;
  Duration spin_;
  /// The outbox, followed by the receive buffers.
  std::vector<std::byte> buffer_;
  net::EventLoop loop_;
  std::map<Rank, tcp::Stream> streams_;
  /// The streams that have not finished the current round.
  std::map<Rank, tcp::Stream*> active_;
};

}  // namespace roundel
