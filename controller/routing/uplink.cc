#include "controller/routing/uplink.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "controller/codec.h"
#include "controller/routing/relay.h"

namespace roundel {
namespace {

/// The uplink of a rank that is no relay.
class Spur final : public Uplink {
 public:
  Spur(Rank via, std::size_t cache_capacity)
      : via_(via), direct_(cache_capacity), relayed_(cache_capacity) {}

  void send(Report report, Duration /*now*/, Mail& mail) override {
    if (!is_relayed() || is_express(report)) {
      wire::Writer out = mail.to(kCoordinatorRank);
      direct_.encode(report, out);
    }
    // A halt goes both ways, or the relay might report the end of this link as the cause.
    if (is_relayed() && !std::holds_alternative<Heartbeat>(report)) {
      wire::Writer out = mail.to(via_);
      relayed_.encode(report, out);
    }
  }

  std::vector<Decision> receive(Rank from, std::span<const std::byte> message, Duration now,
                                Mail& mail) override {
    std::vector<Decision> decisions;
    for (wire::Reader in(message); !in.empty();) {
      Decision decision = decode_decision(in);
      if (from != via_ && !is_express(decision)) {
        early_.push_back(std::move(decision));
      } else if (is_relayed() && std::holds_alternative<Bypass>(decision)) {
        send(Bypass{}, now, mail);
        via_ = kCoordinatorRank;
        std::ranges::move(std::exchange(early_, {}), std::back_inserter(decisions));
      } else {
        decisions.push_back(std::move(decision));
      }
    }
    return decisions;
  }

  /// If the relay has died, the coordinator will say so.
  std::vector<Decision> lost(Rank /*peer*/, std::string_view /*evidence*/,
                             Mail& /*mail*/) override {
    return {};
  }

  [[nodiscard]] std::optional<Duration> deadline() const override { return std::nullopt; }
  void release(Duration /*now*/, Mail& /*mail*/) override {}

 private:
  [[nodiscard]] bool is_relayed() const { return via_ != kCoordinatorRank; }

  Rank via_;
  ReportEncoder direct_;
  ReportEncoder relayed_;
  /// What has come straight from the coordinator ahead of the relay's `Bypass`.
  std::vector<Decision> early_;
};

}  // namespace

std::unique_ptr<Uplink> Uplink::create(Rank rank, const Party& party, const Topology& topology,
                                       std::size_t cache_capacity) {
  if (party.empty()) return std::make_unique<Spur>(kCoordinatorRank, cache_capacity);
  if (rank != party.front()) return std::make_unique<Spur>(party.front(), cache_capacity);
  return std::make_unique<Relay>(party, topology, cache_capacity);
}

}  // namespace roundel
