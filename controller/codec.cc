#include "controller/codec.h"

#include <algorithm>
#include <type_traits>

#include "base/limits.h"
#include "base/overloaded.h"

namespace roundel {
namespace {

constexpr Duration kMaxRequestAge = std::chrono::hours(1);

enum class Form : std::uint8_t { whole, whole_into_slot, slot, last = slot };

}  // namespace

void RankMessageEncoder::encode(const RankMessage& message, wire::Writer& out) {
  out.write(message.index());
  std::visit(Overloaded{[&](const Request& request) {
                          out.write(request.id);
                          encode(request.descriptor, out);
                          encode_age(request.age, out);
                        },
                        [&](const auto& other) { out.write(other); }},
             message);
}

void RankMessageEncoder::encode(const SharedDescriptor& descriptor, wire::Writer& out) {
  if (capacity_ == 0) {
    out.write(Form::whole);
    out.write(*descriptor);
    return;
  }
  const auto [cached, is_new] = slot_of_.try_emplace(descriptor, next_slot_);
  out.write(is_new ? Form::whole_into_slot : Form::slot);
  out.write(cached->second);
  if (!is_new) return;

  out.write(*descriptor);
  if (next_slot_ == slots_.size()) {
    slots_.push_back(descriptor);
  } else {
    slot_of_.erase(slots_[next_slot_]);
    slots_[next_slot_] = descriptor;
  }
  next_slot_ = (next_slot_ + 1) % capacity_;
}

RankMessage RankMessageDecoder::decode(wire::Reader& in) {
  auto message = in.read_alternative<RankMessage>();
  std::visit(Overloaded{[&](Request& request) {
                          request = {in.read<OperationId>(), decode_descriptor(in), decode_age(in)};
                        },
                        [&]<typename Other>(Other& other) { other = in.read<Other>(); }},
             message);
  return message;
}

SharedDescriptor RankMessageDecoder::decode_descriptor(wire::Reader& in) {
  const auto form = in.read<Form>();
  if (form == Form::whole) return std::make_shared<const Descriptor>(in.read<Descriptor>());

  const auto slot = in.read_at_most<std::size_t>(limits::kCacheSlots - 1);
  if (form == Form::whole_into_slot && slot <= slots_.size()) {
    auto descriptor = std::make_shared<const Descriptor>(in.read<Descriptor>());
    if (slot == slots_.size()) slots_.emplace_back();
    slots_[slot] = std::move(descriptor);
  }
  if (slot >= slots_.size()) throw wire::malformed("unknown cache slot");
  return slots_[slot];
}

void encode_age(Duration age, wire::Writer& out) {
  out.write(std::min(age, kMaxRequestAge).count());
}

Duration decode_age(wire::Reader& in) {
  return Duration(in.read_at_most(kMaxRequestAge.count()));
}

}  // namespace roundel
