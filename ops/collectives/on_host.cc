#include "ops/collectives/on_host.h"

#include <algorithm>

#include "ops/collectives/reducer.h"
#include "ops/collectives/rounds.h"

namespace roundel {
namespace {

std::size_t largest_size(std::span<const OwnedPart> parts) {
  std::size_t largest = 0;
  for (const OwnedPart& part : parts)
    largest = std::max({largest, part.from.size(), part.into.size()});
  return largest;
}

}  // namespace

void reduce_on_host(const RankGroup& group, DType dtype, const Reduction& reduction,
                    std::span<const OwnedPart> parts) {
  if (parts.empty()) return;
  Rounds rounds(group, parts.size());
  const std::size_t step = rounds.slot_bytes();
  for (std::size_t offset = 0, end = largest_size(parts); offset < end; offset += step) {
    rounds.begin();
    for (std::size_t slot = 0; slot < parts.size(); ++slot) {
      const auto& [owner, from, into] = parts[slot];
      const Range range = from.part(offset, step);
      rounds.send(owner, slot, from, range);
      for (std::size_t member = 0; owner == group.me && member < group.size(); ++member) {
        rounds.receive(member, slot, range.size);
      }
    }
    std::span<const Received> received = rounds.exchange();
    for (const auto& [owner, from, into] : parts) {
      const Range range = from.part(offset, step);
      if (owner != group.me || range.size == 0) continue;
      Reducer(dtype, into, /*joined_count=*/0)
          .reduce(reduction, range, {group.me, from}, received.first(group.size() - 1));
      received = received.subspan(group.size() - 1);
    }
  }
}

void share_on_host(const RankGroup& group, std::span<const OwnedPart> parts, Cache cache) {
  if (parts.empty() || group.size() == 1) return;
  Rounds rounds(group, parts.size());
  const std::size_t step = rounds.slot_bytes();
  for (std::size_t offset = 0, end = largest_size(parts); offset < end; offset += step) {
    rounds.begin();
    for (std::size_t slot = 0; slot < parts.size(); ++slot) {
      const auto& [owner, from, into] = parts[slot];
      if (owner == group.me) rounds.send_to_all(slot, from, from.part(offset, step));
      rounds.receive(owner, slot, into.part(offset, step).size);
    }
    const Received* received = rounds.exchange().data();
    for (const auto& [owner, from, into] : parts) {
      if (owner != group.me && offset < into.size()) into.write(offset, received++->bytes, cache);
    }
  }
}

}  // namespace roundel
