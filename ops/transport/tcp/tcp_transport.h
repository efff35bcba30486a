#pragma once

#include <map>
#include <string>
#include <vector>

#include "net/peer_listener.h"
#include "ops/transport/tcp/stream.h"
#include "ops/transport/transport.h"

namespace roundel {

/// Moves messages over TCP. Two ranks get a connection when they first exchange a message: the
/// higher one connects, and the lower one accepts. The thread that waits does all data I/O.
class TcpTransport final : public Transport {
 public:
  struct Options {
    Rank rank = 0;
    File listener;
    /// For each rank, the addresses at which it listens, separated by commas and best first.
    std::vector<std::string> addresses;
    net::Credentials credentials;
    /// How long a wait polls before it sleeps.
    Duration spin{};
  };

  TcpTransport(Options options, const Settings& settings);

  [[nodiscard]] std::string_view name() const override { return "TCP"; }
  [[nodiscard]] bool releases_buffers_on_abandon() const override { return true; }
  void send(Transfer& transfer) override;
  void receive(Transfer& transfer) override;
  void abandon() noexcept override;
  void wake() override { loop_.post(); }

  /// Connects to a lower rank now. Returns an empty text, or after `timeout` what went wrong.
  std::string connect(Rank peer, Timeout timeout, const WaitCallback& on_wait);

 private:
  struct Connecting {
    net::Connector connector;
    Stopwatch stopwatch;
  };

  bool test(Transfer& transfer) override;
  void sleep(Duration waited, Duration limit) override;
  std::vector<LostLink> find_lost_links() override;

  /// Returns the stream to `peer`, and begins to connect it if that is this rank's task.
  tcp::Stream& stream_to(Rank peer);
  tcp::Stream& activate(Rank peer);
  void advance_connections();

  Options options_;
  net::EventLoop loop_;
  std::map<Rank, tcp::Stream> streams_;
  std::map<Rank, Connecting> connecting_;
  /// The streams that have unfinished transfers.
  std::map<Rank, tcp::Stream*> active_;
  net::PeerListener listener_;
};

}  // namespace roundel
