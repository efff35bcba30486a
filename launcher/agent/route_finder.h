#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"
#include "launcher/common/protocol.h"
#include "net/authentication.h"

namespace roundel::launcher {

/// Finds each host's route to the first host by connecting to it, because neither host names nor
/// interface names reliably identify a route. It also reserves the job's ports. It never blocks.
class RouteFinder {
 public:
  /// Throws if the host has none of the interfaces that the settings allow.
  RouteFinder(net::EventLoop& loop, const std::string& token, Settings settings);

  // On the first host.
  Listening listen(bool on_loopback);
  void stop_listening() { acceptor_.reset(); }

  /// On any host of an elastic job: reserves a port for rank 0, and returns its addresses.
  std::vector<std::string> reserve_rendezvous_port();
  /// Returns a port that the kernel will not assign as an ephemeral one, but that a rank can bind.
  std::uint16_t reserve_store_port();

  // On the other hosts.
  void probe(const std::vector<std::string>& addresses);

  /// Returns the probe's result once. Throws if there is none within the start timeout.
  std::optional<Route> advance();

 private:
  net::EventLoop& loop_;
  net::Credentials credentials_;
  Settings settings_;
  File rendezvous_port_;
  File store_port_;
  std::optional<net::Acceptor> acceptor_;
  std::optional<net::Connector> connector_;
  Stopwatch stopwatch_;
};

}  // namespace roundel::launcher
