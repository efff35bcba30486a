#pragma once

#include <algorithm>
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

  [[nodiscard]] std::vector<Rank> free_slots() const {
    std::vector<Rank> slots = ranks_below(host.slots);
    for (const auto& [worker, slot] : workers) std::erase(slots, slot);
    return slots;
  }

  /// Blacklists the host for twice as long as last time, and returns a message that says so.
  /// Failures while it is blacklisted do not extend the time.
  std::string blacklist(Duration now, const std::optional<Cooldown>& cooldown) {
    if (!cooldown) {
      blacklisted_until = Duration::max();
      return concat(host.name(), " gets no new workers");
    }
    if (now >= blacklisted_until) {
      Duration time = cooldown->shortest;
      for (int doubling = 0; doubling < failures && time < cooldown->longest; ++doubling) time *= 2;
      blacklisted_until = now + std::min(time, cooldown->longest);
      ++failures;
    }
    return concat(host.name(), " gets no new workers for ", blacklisted_until - now);
  }
};

}  // namespace roundel::launcher
