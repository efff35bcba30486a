#include "controller/relay/group_codec.h"

#include <algorithm>
#include <utility>

namespace roundel {
namespace {

enum class Item : std::uint8_t { of_one, of_all, ages_wanted, last = ages_wanted };

/// Wraps around, so that a member's ids may also be lower than the first member's.
std::uint64_t distance(OperationId from, OperationId to) {
  return static_cast<std::uint64_t>(to) - static_cast<std::uint64_t>(from);
}

/// Whether two batches are equal except for a constant offset in their operation ids.
bool are_alike(const Batch& first, const Batch& other) {
  if (first.number != other.number || first.rows != other.rows) return false;
  const std::uint64_t offset = distance(first.ids.front(), other.ids.front());
  return std::ranges::equal(first.ids, other.ids, [=](OperationId from, OperationId to) {
    return distance(from, to) == offset;
  });
}

template <typename Wanted, typename Message>
Wanted expect(Message message) {
  if (auto* wanted = std::get_if<Wanted>(&message)) return std::move(*wanted);
  throw wire::malformed("that message cannot be for a whole relay group");
}

}  // namespace

void GroupCodec::Offsets::write(std::span<const OperationId> ids, wire::Writer& out) {
  bool changed = false;
  for (std::size_t member = 0; member < ids.size(); ++member) {
    const std::uint64_t offset = distance(ids.front(), ids[member]);
    changed |= std::exchange(values_[member], offset) != offset;
  }
  out.write(changed);
  if (!changed) return;
  for (const std::uint64_t offset : values_) out.write(offset);
}

void GroupCodec::Offsets::read(wire::Reader& in) {
  if (!in.read<bool>()) return;
  for (std::uint64_t& offset : values_) offset = in.read<std::uint64_t>();
}

OperationId GroupCodec::Offsets::apply(std::size_t member, OperationId first) const {
  return OperationId{static_cast<std::uint64_t>(first) + values_[member]};
}

GroupCodec::GroupCodec(RelayGroup group, std::size_t cache_capacity)
    : group_(std::move(group)),
      encoder_(cache_capacity),
      request_offsets_(group_.size()),
      batch_offsets_(group_.size()) {}

void GroupCodec::write(std::size_t member, const RankMessage& message, SendQueue& sends) {
  wire::Writer out = sends.to(kCoordinatorRank);
  out.write(Item::of_one);
  out.write(member);
  encoder_.encode(message, out);
}

void GroupCodec::write(std::span<const Request> requests, SendQueue& sends) {
  wire::Writer out = sends.to(kCoordinatorRank);
  out.write(Item::of_all);
  encoder_.encode(Request{requests.front().id, requests.front().descriptor}, out);
  first_ids_.clear();
  for (const Request& request : requests) first_ids_.push_back(request.id);
  request_offsets_.write(first_ids_, out);
  out.write(with_ages_);
  if (!with_ages_) return;
  for (const Request& request : requests) encode_age(request.age, out);
}

void GroupCodec::read(wire::Reader& in, const Handler<RankMessage>& handle) {
  if (in.read_at_most(Item::of_all) == Item::of_one) {
    const std::size_t member = in.read_at_most(group_.size() - 1);
    return handle(member, decoder_.decode(in));
  }
  const auto first = expect<Request>(decoder_.decode(in));
  request_offsets_.read(in);
  const bool has_ages = in.read<bool>();
  for (std::size_t member = 0; member < group_.size(); ++member) {
    handle(member, Request{request_offsets_.apply(member, first.id), first.descriptor,
                           has_ages ? decode_age(in) : Duration()});
  }
}

void GroupCodec::write(std::span<const Envelope> envelopes, SendQueue& sends) {
  while (!envelopes.empty()) {
    wire::Writer out = sends.to(group_.front());
    const bool is_common = begins_with_common_batch(envelopes);
    out.write(is_common ? Item::of_all : Item::of_one);
    if (is_common) {
      batch_offsets_.write(first_ids_, out);
    } else {
      out.write(std::ranges::lower_bound(group_, envelopes.front().to) - group_.begin());
    }
    out.write(envelopes.front().message);
    envelopes = envelopes.subspan(is_common ? group_.size() : 1);
  }
}

void GroupCodec::ask_for_ages(bool wanted, SendQueue& sends) {
  if (std::exchange(with_ages_, wanted) == wanted) return;
  wire::Writer out = sends.to(group_.front());
  out.write(Item::ages_wanted);
  out.write(wanted);
}

void GroupCodec::read(wire::Reader& in, const Handler<CoordinatorMessage>& handle) {
  switch (in.read<Item>()) {
    case Item::ages_wanted: with_ages_ = in.read<bool>(); break;
    case Item::of_one: {
      const std::size_t member = in.read_at_most(group_.size() - 1);
      handle(member, in.read<CoordinatorMessage>());
      break;
    }
    case Item::of_all: {
      batch_offsets_.read(in);
      const auto first = expect<Batch>(in.read<CoordinatorMessage>());
      for (std::size_t member = 0; member < group_.size(); ++member) {
        Batch batch = first;
        for (OperationId& id : batch.ids) id = batch_offsets_.apply(member, id);
        handle(member, std::move(batch));
      }
    }
  }
}

bool GroupCodec::begins_with_common_batch(std::span<const Envelope> envelopes) {
  const auto* const first = std::get_if<Batch>(&envelopes.front().message);
  if (first == nullptr || envelopes.size() < group_.size()) return false;
  first_ids_.clear();
  for (std::size_t member = 0; member < group_.size(); ++member) {
    const auto* const batch = std::get_if<Batch>(&envelopes[member].message);
    if (envelopes[member].to != group_[member] || batch == nullptr || !are_alike(*first, *batch)) {
      return false;
    }
    first_ids_.push_back(batch->ids.front());
  }
  return true;
}

}  // namespace roundel
