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
  static constexpr Duration kMaxHoldTime = std::chrono::milliseconds(50);

  Relay(const RelayGroup& group, std::size_t cache_capacity);

  void send(RankMessage message, Duration now, SendQueue& sends) override;
  std::vector<CoordinatorMessage> receive(Rank from, std::span<const std::byte> bytes, Duration now,
                                          SendQueue& sends) override;
  void link_lost(Duration now, SendQueue& sends) override;
  [[nodiscard]] std::optional<Duration> deadline() const override;
  void release(Duration now, SendQueue& sends) override;

 private:
  struct Held {
    Request request;
    Duration since;
  };

  struct MemberState {
    RankMessageDecoder decoder;
    std::deque<Held> held;
    /// Unanswered requests that the others must not be held for: those sent alone, and joins.
    std::unordered_set<OperationId> unmerged;
  };

  void forward_up(std::size_t member, RankMessage message, Duration now, SendQueue& sends);
  void send_merged(Duration now, SendQueue& sends);
  void send_unmerged(std::size_t member, const RankMessage& message, SendQueue& sends);
  void forward_down(std::size_t member, CoordinatorMessage message, Duration now, SendQueue& sends);
  static Request take_held(MemberState& state, Duration now);
  [[nodiscard]] bool is_synchronized() const;
  [[nodiscard]] std::size_t member_of(Rank rank) const;

  GroupCodec codec_;
  /// The first is this rank's own member.
  std::vector<MemberState> members_;
  std::vector<Request> merged_;
  std::vector<CoordinatorMessage> own_;
  /// Whether the others have been told to do without it.
  bool is_bypassed_ = false;
};

}  // namespace roundel
