#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"

namespace roundel::launcher {

struct Host {
  /// As ssh takes it: a name or an address, perhaps after "user@".
  std::string destination;
  Rank slots = 1;
  /// Whether it is this machine, so that no ssh is needed.
  bool is_local = false;

  /// What messages call it.
  [[nodiscard]] std::string name() const { return destination.substr(destination.rfind('@') + 1); }
  /// 127.0.0.2, 127.0.0.3 and so on are hosts of their own on this machine, to try things out on.
  [[nodiscard]] bool is_pretend() const;
};

using Hosts = std::vector<Host>;

/// Reads "a:2,b:4". Both throw, naming the entry or the line, if it is not a host.
Hosts parse_host_list(std::string_view list);
Hosts read_hostfile(const std::string& path);
/// The lines of a hostfile, as a discovery script prints them: there may be none, a host without a
/// number has `slots`, and one that comes twice is refused, since it is not clear what that means.
Hosts parse_discovered(const std::string& text, Rank slots);

/// Finds out which hosts are local, and joins those that are one machine, adding up their slots.
Hosts identify(const Hosts& listed);

/// Fills the hosts in order. Each of those returned has as many slots as ranks.
Hosts fill(Hosts hosts, Rank ranks);

/// Each rank's `Host::name`.
std::vector<std::string> host_of_each_rank(const Hosts& filled);

}  // namespace roundel::launcher
