#include "ops/collectives/hops.h"

#include <bit>

namespace roundel {

using enum Hop::Effect;

Schedule ring(std::size_t host, std::size_t hosts) {
  Schedule schedule{.parts = hosts};
  const auto behind = [=](std::size_t steps) { return (host + 2 * hosts - steps) % hosts; };
  // Each part goes round once to be reduced, and once more to be shared.
  for (std::size_t step = 0; step < 2 * (hosts - 1); ++step) {
    Hop hop{.to = {{.host = (host + 1) % hosts, .part = behind(step)}},
            .from = {{.host = behind(1), .part = behind(step + 1)}}};
    if (step + 2 <= hosts) hop.effect = step + 2 == hosts ? complete : combine;
    schedule.hops.push_back(hop);
  }
  return schedule;
}

Schedule recursive_doubling(std::size_t host, std::size_t hosts) {
  // Those beyond a power of two hand their piece to a deputy, and get the result from it.
  const std::size_t core = std::bit_floor(hosts);
  const bool in_core = host < core;
  const auto whole = [=](std::size_t peer, bool if_so) {
    return if_so && peer < hosts ? std::optional(Hop::Leg{peer, 0}) : std::nullopt;
  };

  Schedule schedule{.parts = 1};
  if (core != hosts) {
    schedule.hops.push_back({whole(host ^ core, !in_core), whole(host ^ core, in_core), combine});
  }
  for (std::size_t bit = 1; bit < core; bit *= 2) {
    const auto partner = whole(host ^ bit, in_core);
    schedule.hops.push_back({partner, partner, 2 * bit == core ? complete : combine});
  }
  if (core != hosts) {
    schedule.hops.push_back({whole(host ^ core, in_core), whole(host ^ core, !in_core), replace});
  }
  return schedule;
}

}  // namespace roundel
