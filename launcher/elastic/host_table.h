#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>

#include "launcher/cli/options.h"
#include "launcher/common/protocol.h"

namespace roundel::launcher {

/// A host that an elastic job may use, or has used.
struct HostState {
  /// Has zero slots while the host is not listed.
  Host host;
  /// While the host has an agent: the agent's index, its start time, and its answer.
  std::optional<std::size_t> agent;
  Duration agent_started_at{};
  std::optional<HostInfo> info;
  /// The slot of each worker on this host.
  std::map<WorkerId, Rank> workers;

  int failures = 0;
  /// The host gets no new workers until this time.
  Duration blacklisted_until{};

  [[nodiscard]] std::vector<Rank> free_slots() const;
  /// Blacklists the host for twice as long as last time, and returns a message that says so.
  /// Failures while it is blacklisted do not extend the time.
  std::string blacklist(Duration now, const std::optional<Cooldown>& cooldown);
};

/// All hosts ever listed, oldest first. A host is never removed, so that its blacklisting lasts.
class HostTable {
 public:
  void update(const Hosts& hosts);
  [[nodiscard]] Rank listed_slots() const;

  auto begin() { return hosts_.begin(); }
  auto end() { return hosts_.end(); }
  /// Returns null if that agent has been removed.
  HostState* with_agent(std::size_t agent);

 private:
  std::list<HostState> hosts_;
};

}  // namespace roundel::launcher
