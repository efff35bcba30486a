#include "controller/relay/uplink.h"

#include <cstdint>
#include <utility>

#include "controller/codec.h"
#include "controller/relay/relay.h"
#include "controller/relay/retransmit_queue.h"

namespace roundel {
namespace {

/// The uplink of a rank that is no relay.
class Spur final : public Uplink {
 public:
  Spur(Rank via, std::size_t cache_capacity)
      : via_(via), direct_(cache_capacity), relayed_(cache_capacity) {}

  void send(RankMessage report, Duration now, Mail& mail) override {
    if (!is_relayed()) return send_straight(report, mail);
    if (std::holds_alternative<Heartbeat>(report)) send_straight(RelayAck{heard_}, mail);
    if (is_express(report)) return send_straight(report, mail);
    wire::Writer out = mail.to(via_);
    relayed_.encode(report, out);
    journal_.keep({std::move(report), now});
  }

  std::vector<CoordinatorMessage> receive(Rank from, std::span<const std::byte> message,
                                          Duration now, Mail& mail) override {
    std::vector<CoordinatorMessage> decisions;
    // After a bypass, the coordinator sends it again.
    if (from != kCoordinatorRank && !is_relayed()) return decisions;
    for (wire::Reader in(message); !in.empty();) {
      CoordinatorMessage decision = in.read<CoordinatorMessage>();
      if (const auto* const ack = std::get_if<RelayAck>(&decision)) {
        journal_.acknowledge(ack->count);
      } else if (const auto* const order = std::get_if<Bypass>(&decision)) {
        if (from != kCoordinatorRank) throw wire::malformed("a bypass has come through a relay");
        bypass(*order, now, mail);
      } else if (repeats_ > 0) {
        --repeats_;
      } else {
        heard_ += from != kCoordinatorRank ? 1 : 0;
        decisions.push_back(std::move(decision));
      }
    }
    return decisions;
  }

  void cut(Duration /*now*/, Mail& mail) override {
    if (is_relayed()) send_straight(RelayLinkLost{}, mail);
  }

  [[nodiscard]] std::optional<Duration> deadline() const override { return std::nullopt; }
  void release(Duration /*now*/, Mail& /*mail*/) override {}

 private:
  struct Sent {
    RankMessage report;
    Duration at;
  };

  [[nodiscard]] bool is_relayed() const { return via_ != kCoordinatorRank; }

  void send_straight(const RankMessage& report, Mail& mail) {
    wire::Writer out = mail.to(kCoordinatorRank);
    direct_.encode(report, out);
  }

  void bypass(const Bypass& order, Duration now, Mail& mail) {
    if (!is_relayed() || order.next > heard_) throw wire::malformed("a bypass does not fit");
    via_ = kCoordinatorRank;
    repeats_ = heard_ - order.next;
    journal_.acknowledge(order.received);
    for (auto& [report, at] : journal_.take()) {
      if (auto* const request = std::get_if<Request>(&report)) request->age += now - at;
      send_straight(report, mail);
    }
  }

  Rank via_;
  RankMessageEncoder direct_;
  RankMessageEncoder relayed_;
  /// How many decisions have come through the relay, and the reports that are on that way.
  std::uint64_t heard_ = 0;
  Journal<Sent> journal_;
  /// How many of the decisions that follow a `Bypass` had come through the relay after all.
  std::uint64_t repeats_ = 0;
};

}  // namespace

std::unique_ptr<Uplink> Uplink::create(Rank rank, const RelayGroup& group,
                                       std::size_t cache_capacity) {
  if (group.empty()) return std::make_unique<Spur>(kCoordinatorRank, cache_capacity);
  if (rank != group.front()) return std::make_unique<Spur>(group.front(), cache_capacity);
  return std::make_unique<Relay>(group, cache_capacity);
}

}  // namespace roundel
