#include "controller/fusion.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace roundel {
namespace {

/// Keeps a commit small when the tensors are tiny or empty.
constexpr std::size_t kMostEntries = 4096;

auto fusion_key(const Entry& entry) {
  const Descriptor& descriptor = *entry.descriptor();
  const auto& [op, prescale, postscale] = descriptor.reduction;
  return std::tuple(descriptor.set, descriptor.kind, descriptor.device, op, prescale, postscale,
                    descriptor.root, descriptor.members, entry.joined());
}

std::size_t largest_input(const Entry& entry) {
  if (!has_uneven_rows(entry.descriptor()->kind)) return entry.descriptor()->bytes();
  std::size_t most = 0;
  for (const Entry::Seat& seat : entry.seats) {
    if (!seat.joined) most = std::max(most, seat.request.descriptor->bytes());
  }
  return most;
}

std::int64_t rows_from(const Entry::Seat& sender, std::size_t tensor, std::size_t receiver) {
  if (sender.joined) return 0;
  const Descriptor& sent = *sender.request.descriptor;
  return sent.kind == Kind::alltoall ? sent.splits[receiver] : sent.tensors[tensor].shape.front();
}

}  // namespace

std::vector<Fused> fuse(std::span<const Entry> agreed, std::size_t threshold) {
  struct Open {
    std::size_t index = 0;
    std::size_t bytes = 0;
  };
  std::map<decltype(fusion_key(agreed.front())), Open> open_batches;
  std::vector<Fused> batches;
  for (const Entry& entry : agreed) {
    const Descriptor& descriptor = *entry.descriptor();
    const std::size_t bytes = largest_input(entry);
    const auto [place, is_first] = open_batches.try_emplace(fusion_key(entry));
    Open& open = place->second;
    const bool joins = !is_first && moves_data(descriptor.kind) && threshold > 0 &&
                       open.bytes + bytes <= threshold && batches[open.index].size() < kMostEntries;
    if (!joins) {
      open = {.index = batches.size(), .bytes = 0};
      batches.emplace_back();
    }
    batches[open.index].push_back(&entry);
    open.bytes += bytes;
  }
  return batches;
}

Batch make_batch(const Fused& entries, std::size_t member, std::uint64_t number) {
  Batch batch{.number = number, .joined = entries.front()->joined()};
  batch.tickets.reserve(entries.size());
  for (const Entry* entry : entries) {
    const SharedDescriptor& own = entry->seats[member].request.descriptor;
    batch.tickets.push_back(entry->seats[member].request.ticket);
    if (!has_uneven_rows(own->kind)) continue;
    for (std::size_t tensor = 0; tensor < own->tensors.size(); ++tensor) {
      for (const Entry::Seat& sender : entry->seats) {
        batch.rows.push_back(rows_from(sender, tensor, member));
      }
    }
  }
  return batch;
}

}  // namespace roundel
