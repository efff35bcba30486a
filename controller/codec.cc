#include "controller/codec.h"

#include <algorithm>
#include <type_traits>

#include "base/limits.h"
#include "base/overloaded.h"

namespace roundel {
namespace {

constexpr Duration kOldestRequest = std::chrono::hours(1);

enum class Form : std::uint8_t { whole, whole_into_slot, slot, last = slot };

/// A message's tag on the wire is its index in the variant.
template <typename Message, typename Variant, std::size_t Index = 0>
constexpr std::size_t tag() {
  if constexpr (std::is_same_v<std::variant_alternative_t<Index, Variant>, Message>) {
    return Index;
  } else {
    return tag<Message, Variant, Index + 1>();
  }
}

template <typename Message>
concept Bare = std::is_empty_v<Message>;

template <typename Message>
concept JustAnError = std::is_same_v<Message, Abort> || std::is_same_v<Message, Halt> ||
                      std::is_same_v<Message, Dismissal>;

}  // namespace

void RankMessageEncoder::encode(const RankMessage& report, wire::Writer& out) {
  out.number(report.index());
  std::visit(
      Overloaded{[&](const Request& request) {
                   out.number(request.id);
                   encode(request.descriptor, out);
                   encode_age(request.age, out);
                 },
                 [&](const Blocked& blocked) { out.number(blocked.id); },
                 [&](const Withdrawal& withdrawal) {
                   out.number(withdrawal.id);
                   out.text(withdrawal.reason);
                 },
                 [&](const JustAnError auto& message) { out.error(message.error); },
                 [&](Receipt receipt) { out.number(receipt.count); }, [](const Bare auto&) {}},
      report);
}

void RankMessageEncoder::encode(const SharedDescriptor& descriptor, wire::Writer& out) {
  if (capacity_ == 0) {
    out.number(Form::whole);
    out.descriptor(*descriptor);
    return;
  }
  const auto [cached, is_new] = slot_of_.try_emplace(descriptor, next_slot_);
  out.number(is_new ? Form::whole_into_slot : Form::slot);
  out.number(cached->second);
  if (!is_new) return;

  out.descriptor(*descriptor);
  if (next_slot_ == slots_.size()) {
    slots_.push_back(descriptor);
  } else {
    slot_of_.erase(slots_[next_slot_]);
    slots_[next_slot_] = descriptor;
  }
  next_slot_ = (next_slot_ + 1) % capacity_;
}

RankMessage RankMessageDecoder::decode(wire::Reader& in) {
  switch (in.number<std::size_t>()) {
    case tag<Request, RankMessage>():
      return Request{in.number<OperationId>(), decode_descriptor(in), decode_age(in)};
    case tag<Heartbeat, RankMessage>(): return Heartbeat{};
    case tag<Blocked, RankMessage>(): return Blocked{in.number<OperationId>()};
    case tag<Withdrawal, RankMessage>(): return Withdrawal{in.number<OperationId>(), in.text()};
    case tag<Abort, RankMessage>(): return Abort{in.error()};
    case tag<AbortAck, RankMessage>(): return AbortAck{};
    case tag<Leave, RankMessage>(): return Leave{};
    case tag<Goodbye, RankMessage>(): return Goodbye{};
    case tag<Halt, RankMessage>(): return Halt{in.error()};
    case tag<Receipt, RankMessage>(): return Receipt{in.number<std::uint64_t>()};
    case tag<Cut, RankMessage>(): return Cut{};
    default: throw wire::malformed("unknown report");
  }
}

SharedDescriptor RankMessageDecoder::decode_descriptor(wire::Reader& in) {
  const auto form = in.number<Form>();
  if (form == Form::whole) return std::make_shared<const Descriptor>(in.descriptor());

  const auto slot = in.number<std::size_t>(limits::kCacheSlots - 1);
  if (form == Form::whole_into_slot && slot <= slots_.size()) {
    auto descriptor = std::make_shared<const Descriptor>(in.descriptor());
    if (slot == slots_.size()) slots_.emplace_back();
    slots_[slot] = std::move(descriptor);
  }
  if (slot >= slots_.size()) throw wire::malformed("unknown cache slot");
  return slots_[slot];
}

void encode_age(Duration age, wire::Writer& out) {
  out.number(std::min(age, kOldestRequest).count());
}

Duration decode_age(wire::Reader& in) {
  return Duration(in.number(kOldestRequest.count()));
}

void encode_decision(const CoordinatorMessage& decision, wire::Writer& out) {
  out.number(decision.index());
  std::visit(
      Overloaded{[&](const Batch& batch) {
                   out.number(batch.number);
                   out.numbers(batch.ids);
                   out.numbers(batch.rows);
                   out.numbers(batch.joined);
                 },
                 [&](const Rejection& rejection) {
                   out.number(rejection.id);
                   out.error(rejection.error);
                 },
                 [&](const SetChange& change) {
                   out.number(change.id);
                   out.number(change.kind);
                   out.numbers(change.ranks);
                 },
                 [&](const Resume& resume) { out.number(resume.id); },
                 [&](const JoinResponse& response) {
                   out.number(response.id);
                   out.number(response.last);
                 },
                 [&](const CoordinatorHeartbeat& heartbeat) { out.numbers(heartbeat.silent); },
                 [&](const JustAnError auto& message) { out.error(message.error); },
                 [&](Receipt receipt) { out.number(receipt.count); },
                 [&](Bypass bypass) {
                   out.number(bypass.heard);
                   out.number(bypass.next);
                 }},
      decision);
}

CoordinatorMessage decode_decision(wire::Reader& in) {
  switch (in.number<std::size_t>()) {
    case tag<Batch, CoordinatorMessage>():
      return Batch{in.number<std::uint64_t>(), in.numbers<OperationId>(),
                   in.numbers<std::int64_t>(), in.numbers<Rank>()};
    case tag<CoordinatorHeartbeat, CoordinatorMessage>():
      return CoordinatorHeartbeat{in.numbers<Rank>()};
    case tag<Rejection, CoordinatorMessage>():
      return Rejection{in.number<OperationId>(), in.error()};
    case tag<SetChange, CoordinatorMessage>():
      return SetChange{in.number<OperationId>(), in.number<Kind>(), in.numbers<Rank>()};
    case tag<Abort, CoordinatorMessage>(): return Abort{in.error()};
    case tag<Resume, CoordinatorMessage>(): return Resume{in.number<OperationId>()};
    case tag<JoinResponse, CoordinatorMessage>():
      return JoinResponse{in.number<OperationId>(), in.number<Rank>()};
    case tag<Dismissal, CoordinatorMessage>(): return Dismissal{in.error()};
    case tag<Halt, CoordinatorMessage>(): return Halt{in.error()};
    case tag<Receipt, CoordinatorMessage>(): return Receipt{in.number<std::uint64_t>()};
    case tag<Bypass, CoordinatorMessage>():
      return Bypass{in.number<std::uint64_t>(), in.number<std::uint64_t>()};
    default: throw wire::malformed("unknown decision");
  }
}

}  // namespace roundel
