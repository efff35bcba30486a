#include "controller/fusion.h"

#include <algorithm>
#include <functional>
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

  /// `starts_batch` is true if any member's descriptor says so.
  std::size_t place(const Descriptor& descriptor, std::size_t bytes, std::vector<Rank> joined,
                    bool starts_batch) {
    std::size_t& latest = latest_[descriptor.set];
    if (descriptor.is_plan) return latest = batches_++;
    const auto& [op, prescale, postscale] = descriptor.reduction;
    const auto [found, is_first] =
        open_.try_emplace({descriptor.set, descriptor.kind, descriptor.device, op, prescale,
                           postscale, descriptor.root, descriptor.members, std::move(joined)});
    Open& open = found->second;
    // A group's operation must not overtake the one before it.
    const bool keeps_order = !is_group(descriptor.set) || (open.number == latest && !starts_batch);
    const bool joins = !is_first && keeps_order && moves_data(descriptor.kind) && threshold_ > 0 &&
                       open.bytes + bytes <= threshold_ && open.entries < kMaxEntries;
    if (!joins) open = {.number = batches_++};
    ++open.entries;
    open.bytes += bytes;
    return latest = open.number;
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
  /// The batch of each set's latest operation.
  std::map<SetId, std::size_t> latest_;
};

std::size_t largest_input(const Entry& entry) {
  if (!has_uneven_rows(entry.descriptor()->kind)) return entry.descriptor()->bytes();
  std::size_t max = 0;
  for (const Entry::Slot& slot : entry.slots) {
    if (!slot.joined) max = std::max(max, slot.request.descriptor->bytes());
  }
  return max;
}

bool starts_batch(const Entry& entry) {
  return std::ranges::any_of(entry.slots, [](const Entry::Slot& slot) {
    return !slot.joined && slot.request.descriptor->starts_batch;
  });
}

std::int64_t rows_from(const Descriptor& sent, std::size_t tensor, std::size_t receiver) {
  return sent.kind == Kind::alltoall ? sent.splits[receiver] : sent.tensors[tensor].shape.front();
}

RunLengths rows_for(const Fused& entries, std::size_t receiver) {
  RunLengths rows;
  for (const Entry* entry : entries) {
    for (std::size_t tensor = 0; tensor < entry->descriptor()->tensors.size(); ++tensor) {
      for (const Entry::Slot& sender : entry->slots) {
        rows.append(sender.joined ? 0 : rows_from(*sender.request.descriptor, tensor, receiver));
      }
    }
  }
  return rows;
}

/// Whether some member sends different numbers of rows to different members.
bool has_uneven_splits(const Entry* entry) {
  return std::ranges::any_of(entry->slots, [](const Entry::Slot& sender) {
    if (sender.joined) return false;
    const std::vector<std::int64_t>& splits = sender.request.descriptor->splits;
    return std::ranges::adjacent_find(splits, std::not_equal_to()) != splits.end();
  });
}

}  // namespace

std::vector<Fused> fuse(std::span<const Entry> agreed, std::size_t threshold) {
  FusionPlanner planner(threshold);
  std::vector<Fused> batches;
  for (const Entry& entry : agreed) {
    const std::size_t number = planner.place(*entry.descriptor(), largest_input(entry),
                                             entry.joined(), starts_batch(entry));
    (number < batches.size() ? batches[number] : batches.emplace_back()).push_back(&entry);
  }
  return batches;
}

void send_batches(const Fused& entries, std::uint64_t number, std::vector<Envelope>& out) {
  const Entry& first = *entries.front();
  const bool has_rows = has_uneven_rows(first.descriptor()->kind);
  const bool rows_differ = has_rows && std::ranges::any_of(entries, has_uneven_splits);
  const Batch common{.number = number,
                     .rows = has_rows ? rows_for(entries, 0) : RunLengths(),
                     .joined = first.joined(),
                     .root = first.descriptor()->root};
  for (std::size_t member = 0; member < first.slots.size(); ++member) {
    if (first.slots[member].joined) continue;
    Batch batch = common;
    batch.ids.reserve(entries.size());
    for (const Entry* entry : entries) batch.ids.push_back(entry->slots[member].request.id);
    if (rows_differ) batch.rows = rows_for(entries, member);
    out.push_back({first.set->ranks[member], std::move(batch)});
  }
}

std::vector<Batch> make_voted_batches(std::span<const Request> requests, Rank rank, Rank ranks,
                                      std::size_t threshold) {
  FusionPlanner planner(threshold);
  std::vector<Batch> batches;
  for (const Request& request : requests) {
    const Descriptor& descriptor = *request.descriptor;
    const std::size_t number =
        planner.place(descriptor, descriptor.bytes(), {}, descriptor.starts_batch);
    Batch& batch =
        number < batches.size() ? batches[number] : batches.emplace_back(Batch{.by_vote = true});
    batch.ids.push_back(request.id);
    add_voted_rows(descriptor, rank, ranks, batch);
  }
  return batches;
}

void add_voted_rows(const Descriptor& descriptor, Rank rank, Rank ranks, Batch& batch) {
  if (!has_uneven_rows(descriptor.kind)) return;
  for (std::size_t tensor = 0; tensor < descriptor.tensors.size(); ++tensor) {
    batch.rows.append(rows_from(descriptor, tensor, static_cast<std::size_t>(rank)),
                      static_cast<std::size_t>(ranks));
  }
}

}  // namespace roundel
