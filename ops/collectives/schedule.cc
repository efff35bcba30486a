#include "ops/collectives/schedule.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace roundel {
namespace {

using enum Schedule::Effect;
using Endpoint = Schedule::Endpoint;

/// A link moves about this many bytes in the time that it takes to start a step.
constexpr std::size_t kBytesPerStep = std::size_t{32} << 10;

/// Extends a schedule for a power of two of hosts, the core, to any number. Each host beyond the
/// core sends its data to a partner in the core first, and gets the result back last.
Schedule with_other_hosts(Schedule schedule, std::size_t host, std::size_t hosts) {
  const std::size_t core = std::bit_floor(hosts);
  if (core == hosts) return schedule;
  Schedule::Step first{.effect = combine};
  Schedule::Step last{.effect = replace};
  const Endpoint partner{.host = host ^ core, .parts = schedule.parts};
  if (partner.host < hosts) {
    for (Schedule::Step& step : schedule.steps) {
      if (host >= core) step = {};
      if (step.to) step.to->is_fresh = false;
      if (step.from) step.from->is_fresh = false;
    }
    (host >= core ? first.to : first.from).emplace(partner).is_fresh = true;
    (host >= core ? last.from : last.to) = partner;
  }
  schedule.steps.insert(schedule.steps.begin(), first);
  schedule.steps.push_back(last);
  schedule.parts_per_message = schedule.parts;
  return schedule;
}

}  // namespace

Schedule recursive_doubling(std::size_t host, std::size_t hosts) {
  const std::size_t core = std::bit_floor(hosts);
  Schedule schedule;
  for (std::size_t bit = 1; bit < core; bit *= 2) {
    const Endpoint partner{.host = host ^ bit, .is_fresh = bit == 1};
    schedule.steps.push_back({partner, partner, 2 * bit == core ? complete : combine});
  }
  return with_other_hosts(std::move(schedule), host, hosts);
}

Schedule halving_and_doubling(std::size_t host, std::size_t hosts) {
  const std::size_t core = std::bit_floor(hosts);
  Schedule schedule{.parts = core, .parts_per_message = core / 2};
  // The `size` parts around the one that `owner` completes, exchanged with the host at that
  // distance.
  const auto block_of = [=](std::size_t owner, std::size_t size, bool is_fresh) {
    return Endpoint{host ^ size, owner % core / size * size, size, is_fresh};
  };
  for (std::size_t size = core / 2; size > 0; size /= 2) {
    const bool is_fresh = 2 * size == core;
    schedule.steps.push_back({block_of(host ^ size, size, is_fresh), block_of(host, size, is_fresh),
                              size == 1 ? complete : combine});
  }
  for (std::size_t size = 1; size < core; size *= 2) {
    schedule.steps.push_back(
        {block_of(host, size, false), block_of(host ^ size, size, false), replace});
  }
  return with_other_hosts(std::move(schedule), host, hosts);
}

Schedule ring(std::size_t host, std::size_t hosts) {
  Schedule schedule{.parts = hosts};
  const auto behind = [=](std::size_t distance) { return (host + 2 * hosts - distance) % hosts; };
  // Each part travels around the ring twice: first to be reduced, then to be distributed.
  for (std::size_t index = 0; index < 2 * (hosts - 1); ++index) {
    const bool reduces = index + 1 < hosts;
    Schedule::Step step{
        .to = {{.host = (host + 1) % hosts, .first_part = behind(index), .is_fresh = index == 0}},
        .from = {{.host = behind(1), .first_part = behind(index + 1), .is_fresh = reduces}}};
    if (reduces) step.effect = index + 2 == hosts ? complete : combine;
    schedule.steps.push_back(step);
  }
  return schedule;
}

Algorithm choose_algorithm(std::size_t hosts, std::size_t bytes) {
  // Each cost is the time on the longest path, in the bytes that a link would move meanwhile.
  const std::size_t core = std::bit_floor(hosts);
  const auto levels = static_cast<std::size_t>(std::countr_zero(core));
  const std::size_t others = core == hosts ? 0 : 2 * (kBytesPerStep + bytes);
  const std::size_t doubling = levels * (kBytesPerStep + bytes) + others;
  const std::size_t halving = 2 * (levels * kBytesPerStep + bytes - bytes / core) + others;
  const std::size_t around = 2 * (hosts - 1) * (kBytesPerStep + bytes / hosts);
  if (doubling <= std::min(halving, around)) return recursive_doubling;
  // Once its steps are a small part of the time, the ring is the safer choice: it sends only to
  // neighbours, so it needs no bandwidth across the middle of a network.
  return around <= halving + halving / 8 ? ring : halving_and_doubling;
}

}  // namespace roundel
