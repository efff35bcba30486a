#include "controller/fusion.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace roundel {
namespace {

/// Bounds the size of a batch's message when the tensors are tiny or empty.
constexpr std::size_t kMaxEntries = 4096;

/// Assigns operations to batches, which are numbered in the order of their first operations.
class FusionPlanner {
 public:
  explicit FusionPlanner(std::size_t threshold) : threshold_(threshold) {}

  std::size_t place(const Descriptor& descriptor, std::size_t bytes, std::vector<Rank> joined) {
    if (descriptor.is_plan) return batches_++;
    const auto& [op, prescale, postscale] = descriptor.reduction;
    const auto [found, is_first] =
        open_.try_emplace({descriptor.set, descriptor.kind, descriptor.device, op, prescale,
                           postscale, descriptor.root, descriptor.members, std::move(joined)});
    Open& open = found->second;
    const bool joins = !is_first && moves_data(descriptor.kind) && threshold_ > 0 &&
                       open.bytes + bytes <= threshold_ && open.entries < kMaxEntries;
    if (!joins) open = {.number = batches_++};
    ++open.entries;
    open.bytes += bytes;
    return open.number;
  }

 private:
  using Key = std::tuple<SetId, Kind, Device, ReduceOp, double, double, Rank, std::vector<Rank>,
                         std::vector<Rank>>;
  struct Open {
    std::size_t number = 0;
    std::size_t entries = 0;
    std::size_t bytes = 0;
  };

  std::size_t threshold_;
  std::size_t batches_ = 0;
  std::map<Key, Open> open_;
};

std::size_t largest_input(const Entry& entry) {
  if (!has_uneven_rows(entry.descriptor()->kind)) return entry.descriptor()->bytes();
  std::size_t max = 0;
  for (const Entry::Slot& slot : entry.slots) {
    if (!slot.joined) max = std::max(max, slot.request.descriptor->bytes());
  }
  return max;
}

std::int64_t rows_from(const Descriptor& sent, std::size_t tensor, std::size_t receiver) {
  return sent.kind == Kind::alltoall ? sent.splits[receiver] : sent.tensors[tensor].shape.front();
}

}  // namespace

std::vector<Fused> fuse(std::span<const Entry> agreed, std::size_t threshold) {
  FusionPlanner planner(threshold);
  std::vector<Fused> batches;
  for (const Entry& entry : agreed) {
    const std::size_t number =
        planner.place(*entry.descriptor(), largest_input(entry), entry.joined());
    (number < batches.size() ? batches[number] : batches.emplace_back()).push_back(&entry);
  }
  return batches;
}

Batch make_batch(const Fused& entries, std::size_t member, std::uint64_t number) {
  Batch batch{.number = number, .joined = entries.front()->joined()};
  batch.ids.reserve(entries.size());
  for (const Entry* entry : entries) {
    const SharedDescriptor& own = entry->slots[member].request.descriptor;
    batch.ids.push_back(entry->slots[member].request.id);
    if (!has_uneven_rows(own->kind)) continue;
    for (std::size_t tensor = 0; tensor < own->tensors.size(); ++tensor) {
      for (const Entry::Slot& sender : entry->slots) {
        batch.rows.push_back(sender.joined ? 0
                                           : rows_from(*sender.request.descriptor, tensor, member));
      }
    }
  }
  return batch;
}

std::vector<Batch> make_voted_batches(std::span<const Request> requests, Rank rank, Rank ranks,
                                      std::size_t threshold) {
  FusionPlanner planner(threshold);
  std::vector<Batch> batches;
  for (const Request& request : requests) {
    const std::size_t number = planner.place(*request.descriptor, request.descriptor->bytes(), {});
    Batch& batch =
        number < batches.size() ? batches[number] : batches.emplace_back(Batch{.by_vote = true});
    batch.ids.push_back(request.id);
    add_voted_rows(*request.descriptor, rank, ranks, batch);
  }
  return batches;
}

void add_voted_rows(const Descriptor& descriptor, Rank rank, Rank ranks, Batch& batch) {
  if (!has_uneven_rows(descriptor.kind)) return;
  for (std::size_t tensor = 0; tensor < descriptor.tensors.size(); ++tensor) {
    batch.rows.insert(batch.rows.end(), static_cast<std::size_t>(ranks),
                      rows_from(descriptor, tensor, static_cast<std::size_t>(rank)));
  }
}

}  // namespace roundel
