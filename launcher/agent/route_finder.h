#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"
#include "launcher/common/protocol.h"
#include "net/authentication.h"

namespace roundel::launcher {

/// Finds out by trying how the hosts can reach the first one, since neither their names nor those
/// of their interfaces can be trusted to say. It never blocks.
class Routes {
 public:
  /// Throws if the host has none of the interfaces that the settings allow.
  Routes(net::EventLoop& loop, const std::string& token, Settings settings);

  // On the first host.
  Listening listen(bool on_loopback);
  void stop_answering() { acceptor_.reset(); }

  /// On any host of an elastic job: reserves a port for rank 0, and returns its addresses.
  std::vector<std::string> offer();
  /// A port that the kernel will give to nobody by chance, but at which a rank can listen.
  std::uint16_t set_port_aside();

  // On the others.
  void probe(const std::vector<std::string>& addresses);

  /// Returns a probe's result, once. Throws if there is none by the start timeout.
  std::optional<Route> advance();

 private:
  net::EventLoop& loop_;
  net::Credentials credentials_;
  Settings settings_;
  File reserved_port_;
  File spare_port_;
  std::optional<net::Acceptor> acceptor_;
  std::optional<net::Connector> connector_;
  Stopwatch watch_;
};

}  // namespace roundel::launcher
