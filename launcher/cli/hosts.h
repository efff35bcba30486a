#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"

namespace roundel::launcher {

struct Host {
  /// ssh's destination: a name or an address, with an optional "user@".
  std::string destination;
  Rank slots = 1;
  /// Whether the host is this machine, so that no ssh is needed.
  bool is_local = false;

  /// The name used in messages.
  [[nodiscard]] std::string name() const { return destination.substr(destination.rfind('@') + 1); }
  /// 127.0.0.2, 127.0.0.3 and so on run on this machine but count as separate hosts, for testing.
  [[nodiscard]] bool is_simulated() const;
};

using Hosts = std::vector<Host>;

/// Parses "a:2,b:4". This and `read_hostfile` throw at a bad host, naming the entry or line.
Hosts parse_host_list(std::string_view list);
Hosts read_hostfile(const std::string& path);
/// Parses a discovery script's output as a hostfile. The list may be empty, `slots` is the default
/// for a host. A repeated host counts once, with its largest number of slots, because a script that
/// merges several sources of hosts may well repeat one.
Hosts parse_discovered(const std::string& text, Rank slots);

/// Marks the local hosts, and merges names of the same machine, adding up their slots.
Hosts merge_aliases(const Hosts& listed);

/// Fills the hosts with `ranks` in order. Returns the used hosts, with one slot for each rank.
Hosts assign_slots(Hosts hosts, Rank ranks);

/// Each rank's `Host::name`.
std::vector<std::string> host_of_each_rank(const Hosts& filled);

}  // namespace roundel::launcher
