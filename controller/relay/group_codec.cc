#include "controller/relay/group_codec.h"

#include <algorithm>
#include <utility>

namespace roundel {
namespace {

enum class Item : std::uint8_t { of_one, of_all, ages_wanted, last = ages_wanted };

/// Wraps round, so that a member may be behind the first.
std::uint64_t distance(OperationId from, OperationId to) {
  return static_cast<std::uint64_t>(to) - static_cast<std::uint64_t>(from);
}

/// Whether they differ in nothing but a constant that is added to the tickets.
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
  throw wire::malformed("that cannot be a whole party's");
}

}  // namespace

void Trunk::Offsets::write(std::span<const OperationId> ids, wire::Writer& out) {
  bool changed = false;
  for (std::size_t member = 0; member < ids.size(); ++member) {
    const std::uint64_t offset = distance(ids.front(), ids[member]);
    changed |= std::exchange(values_[member], offset) != offset;
  }
  out.write(changed);
  if (!changed) return;
  for (const std::uint64_t offset : values_) out.write(offset);
}

void Trunk::Offsets::read(wire::Reader& in) {
  if (!in.read<bool>()) return;
  for (std::uint64_t& offset : values_) offset = in.read<std::uint64_t>();
}

OperationId Trunk::Offsets::apply(std::size_t member, OperationId first) const {
  return OperationId{static_cast<std::uint64_t>(first) + values_[member]};
}

Trunk::Trunk(RelayGroup group, std::size_t cache_capacity)
    : group_(std::move(group)),
      encoder_(cache_capacity),
      asked_(group_.size()),
      committed_(group_.size()) {}

void Trunk::write(std::size_t member, const RankMessage& report, Mail& mail) {
  wire::Writer out = mail.to(kCoordinatorRank);
  out.write(Item::of_one);
  out.write(member);
  encoder_.encode(report, out);
}

void Trunk::write(std::span<const Request> requests, Mail& mail) {
  wire::Writer out = mail.to(kCoordinatorRank);
  out.write(Item::of_all);
  encoder_.encode(Request{requests.front().id, requests.front().descriptor}, out);
  firsts_.clear();
  for (const Request& request : requests) firsts_.push_back(request.id);
  asked_.write(firsts_, out);
  out.write(with_ages_);
  if (!with_ages_) return;
  for (const Request& request : requests) encode_age(request.age, out);
}

void Trunk::read(wire::Reader& in, const Take<RankMessage>& take) {
  if (in.read_at_most(Item::of_all) == Item::of_one) {
    const std::size_t member = in.read_at_most(group_.size() - 1);
    return take(member, decoder_.decode(in));
  }
  const auto first = expect<Request>(decoder_.decode(in));
  asked_.read(in);
  const bool has_ages = in.read<bool>();
  for (std::size_t member = 0; member < group_.size(); ++member) {
    take(member, Request{asked_.apply(member, first.id), first.descriptor,
                         has_ages ? decode_age(in) : Duration()});
  }
}

void Trunk::write(std::span<const Envelope> envelopes, Mail& mail) {
  while (!envelopes.empty()) {
    wire::Writer out = mail.to(group_.front());
    const bool is_common = begins_with_common_batch(envelopes);
    out.write(is_common ? Item::of_all : Item::of_one);
    if (is_common) {
      committed_.write(firsts_, out);
    } else {
      out.write(std::ranges::lower_bound(group_, envelopes.front().to) - group_.begin());
    }
    out.write(envelopes.front().message);
    envelopes = envelopes.subspan(is_common ? group_.size() : 1);
  }
}

void Trunk::ask_for_ages(bool wanted, Mail& mail) {
  if (std::exchange(with_ages_, wanted) == wanted) return;
  wire::Writer out = mail.to(group_.front());
  out.write(Item::ages_wanted);
  out.write(wanted);
}

void Trunk::read(wire::Reader& in, const Take<CoordinatorMessage>& take) {
  switch (in.read<Item>()) {
    case Item::ages_wanted: with_ages_ = in.read<bool>(); break;
    case Item::of_one: {
      const std::size_t member = in.read_at_most(group_.size() - 1);
      take(member, in.read<CoordinatorMessage>());
      break;
    }
    case Item::of_all: {
      committed_.read(in);
      const auto first = expect<Batch>(in.read<CoordinatorMessage>());
      for (std::size_t member = 0; member < group_.size(); ++member) {
        Batch batch = first;
        for (OperationId& id : batch.ids) id = committed_.apply(member, id);
        take(member, std::move(batch));
      }
    }
  }
}

bool Trunk::begins_with_common_batch(std::span<const Envelope> envelopes) {
  const auto* const first = std::get_if<Batch>(&envelopes.front().message);
  if (first == nullptr || envelopes.size() < group_.size()) return false;
  firsts_.clear();
  for (std::size_t member = 0; member < group_.size(); ++member) {
    const auto* const batch = std::get_if<Batch>(&envelopes[member].message);
    if (envelopes[member].to != group_[member] || batch == nullptr || !are_alike(*first, *batch)) {
      return false;
    }
    firsts_.push_back(batch->ids.front());
  }
  return true;
}

}  // namespace roundel
