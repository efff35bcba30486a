#include "ops/collectives/schedule.h"

#include <bit>

namespace roundel {

using enum ScheduleStep::Effect;

Schedule ring(std::size_t host, std::size_t hosts) {
  Schedule schedule{.parts = hosts};
  const auto behind = [=](std::size_t distance) { return (host + 2 * hosts - distance) % hosts; };
  // Each part travels around the ring twice: first to be reduced, then to be distributed.
  for (std::size_t index = 0; index < 2 * (hosts - 1); ++index) {
    ScheduleStep step{.to = {{.host = (host + 1) % hosts, .part = behind(index)}},
                      .from = {{.host = behind(1), .part = behind(index + 1)}}};
    if (index + 2 <= hosts) step.effect = index + 2 == hosts ? complete : combine;
    schedule.steps.push_back(step);
  }
  return schedule;
}

Schedule recursive_doubling(std::size_t host, std::size_t hosts) {
  // Each host beyond the largest power of two sends its data to a partner, and awaits the result.
  const std::size_t core = std::bit_floor(hosts);
  const bool in_core = host < core;
  const auto whole = [=](std::size_t peer, bool active) {
    return active && peer < hosts ? std::optional(ScheduleStep::Endpoint{peer, 0}) : std::nullopt;
  };

  Schedule schedule{.parts = 1};
  if (core != hosts) {
    schedule.steps.push_back({whole(host ^ core, !in_core), whole(host ^ core, in_core), combine});
  }
  for (std::size_t bit = 1; bit < core; bit *= 2) {
    const auto partner = whole(host ^ bit, in_core);
    schedule.steps.push_back({partner, partner, 2 * bit == core ? complete : combine});
  }
  if (core != hosts) {
    schedule.steps.push_back({whole(host ^ core, in_core), whole(host ^ core, !in_core), replace});
  }
  return schedule;
}

}  // namespace roundel
