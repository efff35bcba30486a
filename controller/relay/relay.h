#pragma once

#include <deque>
#include <unordered_set>

#include "controller/relay/group_codec.h"
#include "controller/relay/uplink.h"

namespace roundel {

/// The uplink of a relay group's first rank, which also forwards the other ranks' messages.
///
/// An operation on the global set cannot run before the whole group has requested it. So the relay
/// holds each request until then, and sends one merged request. If the ranks' requests differ, the
/// relay forwards everything unmerged until those requests are answered. It never reorders a rank's
/// messages.
class Relay final : public Uplink {
 public:
  /// The longest time for which a request is held. Meanwhile an error may name that rank as
  /// missing.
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
    /// The rank's pending joins and unmerged requests. While there are any, nothing is merged.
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
  /// One for each rank of the group, starting with this one.
  std::vector<MemberState> members_;
  std::vector<Request> merged_;
  std::vector<CoordinatorMessage> own_;
  /// Whether the coordinator has told the group to stop using this relay.
  bool is_bypassed_ = false;
};

}  // namespace roundel
