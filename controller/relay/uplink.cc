#include "controller/relay/uplink.h"

#include <cstdint>
#include <utility>

#include "controller/codec.h"
#include "controller/relay/relay.h"
#include "controller/relay/retransmit_queue.h"

namespace roundel {
namespace {

/// The uplink of a rank that is not a relay itself.
class PlainUplink final : public Uplink {
 public:
  PlainUplink(Rank via, std::size_t cache_capacity)
      : via_(via), direct_(cache_capacity), relayed_(cache_capacity) {}

  void send(RankMessage message, Duration now, SendQueue& sends) override {
    if (!is_relayed()) return send_directly(message, sends);
    if (std::holds_alternative<Heartbeat>(message)) send_directly(RelayAck{received_}, sends);
    if (skips_relay(message)) return send_directly(message, sends);
    wire::Writer out = sends.to(via_);
    relayed_.encode(message, out);
    unacked_.keep({std::move(message), now});
  }

  std::vector<CoordinatorMessage> receive(Rank from, std::span<const std::byte> bytes, Duration now,
                                          SendQueue& sends) override {
    std::vector<CoordinatorMessage> messages;
    // After a bypass, ignore the relay: the coordinator resends its messages directly.
    if (from != kCoordinatorRank && !is_relayed()) return messages;
    for (wire::Reader in(bytes); !in.empty();) {
      auto message = in.read<CoordinatorMessage>();
      if (const auto* const ack = std::get_if<RelayAck>(&message)) {
        unacked_.acknowledge(ack->count);
      } else if (const auto* const order = std::get_if<Bypass>(&message)) {
        if (from != kCoordinatorRank) throw wire::malformed("a bypass has come through a relay");
        bypass(*order, now, sends);
      } else if (repeats_ > 0) {
        --repeats_;
      } else {
        received_ += from != kCoordinatorRank ? 1 : 0;
        messages.push_back(std::move(message));
      }
    }
    return messages;
  }

  void link_lost(Duration /*now*/, SendQueue& sends) override {
    if (is_relayed()) send_directly(RelayLinkLost{}, sends);
  }

 private:
  struct Sent {
    RankMessage message;
    Duration at;
  };

  [[nodiscard]] bool is_relayed() const { return via_ != kCoordinatorRank; }

  void send_directly(const RankMessage& message, SendQueue& sends) {
    wire::Writer out = sends.to(kCoordinatorRank);
    direct_.encode(message, out);
  }

  void bypass(const Bypass& order, Duration now, SendQueue& sends) {
    if (!is_relayed() || order.next > received_) throw wire::malformed("a bypass does not fit");
    via_ = kCoordinatorRank;
    repeats_ = received_ - order.next;
    unacked_.acknowledge(order.received);
    for (auto& [message, at] : unacked_.take()) {
      if (auto* const request = std::get_if<Request>(&message)) request->age += now - at;
      send_directly(message, sends);
    }
  }

  Rank via_;
  RankMessageEncoder direct_;
  RankMessageEncoder relayed_;
  /// How many of the coordinator's messages have arrived through the relay.
  std::uint64_t received_ = 0;
  RetransmitQueue<Sent> unacked_;
  /// How many of the messages resent after a `Bypass` are duplicates, which are skipped.
  std::uint64_t repeats_ = 0;
};

}  // namespace

std::unique_ptr<Uplink> Uplink::create(Rank rank, const RelayGroup& group,
                                       std::size_t cache_capacity) {
  if (group.empty()) return std::make_unique<PlainUplink>(kCoordinatorRank, cache_capacity);
  if (rank != group.front()) return std::make_unique<PlainUplink>(group.front(), cache_capacity);
  return std::make_unique<Relay>(group, cache_capacity);
}

}  // namespace roundel
