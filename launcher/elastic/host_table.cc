#include "launcher/elastic/sites.h"

#include <algorithm>

#include "base/limits.h"

namespace roundel::launcher {

std::vector<Rank> Site::free_slots() const {
  std::vector<Rank> slots = ranks_below(host.slots);
  for (const auto& [worker, slot] : workers) std::erase(slots, slot);
  return slots;
}

std::string Site::bar(Duration now, const std::optional<Cooldown>& cooldown) {
  if (!cooldown) {
    barred_until = Duration::max();
    return concat(host.name(), " gets no new workers");
  }
  if (now >= barred_until) {
    Duration time = cooldown->shortest;
    for (int doubling = 0; doubling < failures && time < cooldown->longest; ++doubling) time *= 2;
    barred_until = now + std::min(time, cooldown->longest);
    ++failures;
  }
  return concat(host.name(), " gets no new workers for ", barred_until - now);
}

void Sites::list(const Hosts& hosts) {
  std::map<std::string, Site*> known;
  for (Site& site : sites_) {
    site.host.slots = 0;
    known.emplace(site.host.name(), &site);
  }
  for (const Host& host : hosts) {
    (known.contains(host.name()) ? *known.at(host.name()) : sites_.emplace_back()).host = host;
  }
}

Rank Sites::listed_slots() const {
  Rank slots = 0;
  for (const Site& site : sites_) slots = std::min<Rank>(slots + site.host.slots, limits::kRanks);
  return slots;
}

Site* Sites::with_agent(std::size_t agent) {
  const auto found = std::ranges::find(sites_, std::optional(agent), &Site::agent);
  return found == sites_.end() ? nullptr : &*found;
}

}  // namespace roundel::launcher
