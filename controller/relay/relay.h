#pragma once

#include <deque>
#include <unordered_set>

#include "controller/relay/group_codec.h"
#include "controller/relay/uplink.h"

namespace roundel {

/// The uplink of a party's first rank, which serves the others too.
///
/// An operation of the global set cannot run before the whole party has asked for it, so nothing is
/// lost by holding a request until then. Whenever the party is out of step, the relay passes on all
/// that it has and gets, until those requests are answered. No member's order ever changes.
class Relay final : public Uplink {
 public:
  /// The longest that it holds a request. Meanwhile an error may name that rank among the missing.
  static constexpr Duration kPatience = std::chrono::milliseconds(50);

  Relay(const RelayGroup& group, std::size_t cache_capacity);

  void send(RankMessage report, Duration now, Mail& mail) override;
  std::vector<CoordinatorMessage> receive(Rank from, std::span<const std::byte> message,
                                          Duration now, Mail& mail) override;
  void cut(Duration now, Mail& mail) override;
  [[nodiscard]] std::optional<Duration> deadline() const override;
  void release(Duration now, Mail& mail) override;

 private:
  struct Held {
    Request request;
    Duration since;
  };

  struct Client {
    RankMessageDecoder decoder;
    std::deque<Held> held;
    /// Unanswered requests that the others must not be held for: those sent alone, and joins.
    std::unordered_set<OperationId> alone;
  };

  void pass_up(std::size_t member, RankMessage report, Duration now, Mail& mail);
  void send_together(Duration now, Mail& mail);
  void send_alone(std::size_t member, const RankMessage& report, Mail& mail);
  void pass_down(std::size_t member, CoordinatorMessage decision, Duration now, Mail& mail);
  static Request take_held(Client& client, Duration now);
  [[nodiscard]] bool is_in_step() const;
  [[nodiscard]] std::size_t member_of(Rank rank) const;

  Trunk trunk_;
  /// The first is this rank's own member.
  std::vector<Client> clients_;
  std::vector<Request> together_;
  std::vector<CoordinatorMessage> own_;
  /// Whether the others have been told to do without it.
  bool is_bypassed_ = false;
};

}  // namespace roundel
