#include "launcher/elastic/host_table.h"

#include <algorithm>

#include "base/limits.h"

namespace roundel::launcher {

std::vector<Rank> HostState::free_slots() const {
  std::vector<Rank> slots = ranks_below(host.slots);
  for (const auto& [worker, slot] : workers) std::erase(slots, slot);
  return slots;
}

std::string HostState::blacklist(Duration now, const std::optional<Cooldown>& cooldown) {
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

void HostTable::update(const Hosts& hosts) {
  std::map<std::string, HostState*> known;
  for (HostState& node : hosts_) {
    node.host.slots = 0;
    known.emplace(node.host.name(), &node);
  }
  for (const Host& host : hosts) {
    (known.contains(host.name()) ? *known.at(host.name()) : hosts_.emplace_back()).host = host;
  }
}

Rank HostTable::listed_slots() const {
  Rank slots = 0;
  for (const HostState& node : hosts_) {
    slots = std::min<Rank>(slots + node.host.slots, limits::kRanks);
  }
  return slots;
}

HostState* HostTable::with_agent(std::size_t agent) {
  const auto found = std::ranges::find(hosts_, std::optional(agent), &HostState::agent);
  return found == hosts_.end() ? nullptr : &*found;
}

}  // namespace roundel::launcher
