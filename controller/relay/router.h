#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/non_movable.h"
#include "controller/coordinator.h"
#include "controller/relay/group_codec.h"
#include "controller/relay/retransmit_queue.h"

namespace roundel {

/// The coordinator's end of every `Uplink`. It takes a rank off its relay for good when either of
/// them is dismissed, the relay is silent, or a link within the party is cut. A pure state machine.
/// Not thread-safe.
class RelayRouter : NonMovable {
 public:
  RelayRouter(Coordinator& coordinator, Rank ranks, const std::vector<RelayGroup>& relay_groups);

  /// Throws if the message is malformed.
  void receive(Rank from, std::span<const std::byte> bytes, Duration now, SendQueue& sends);
  /// `with_ages` is whether the times of the ranks' next requests matter.
  void send(std::vector<Envelope> envelopes, bool with_ages, SendQueue& sends);
  /// The relays that it has given up on for their silence, since the last call.
  std::vector<Rank> take_silent_relays() { return std::exchange(silent_relays_, {}); }

 private:
  struct GroupState {
    GroupCodec codec;
    std::vector<Envelope> outgoing;
    bool is_bypassed = false;

    [[nodiscard]] Rank relay() const { return codec.group().front(); }
  };

  struct RankState {
    /// Null if the rank's messages go straight. A relay's own go on its trunk.
    GroupState* group = nullptr;
    RankMessageDecoder decoder;
    /// How many reports have come through the relay, and the decisions that are on that way.
    std::uint64_t received = 0;
    RetransmitQueue<CoordinatorMessage> unacked;
  };

  void receive_from_relay(GroupState& group, wire::Reader& in, Duration now, SendQueue& sends);
  void flush(GroupState& group, SendQueue& sends);
  void bypass(Rank rank, SendQueue& sends);
  void bypass_group(GroupState& group, SendQueue& sends);
  RankState& rank_state(Rank rank) { return ranks_.at(static_cast<std::size_t>(rank)); }

  Coordinator& coordinator_;
  std::vector<GroupState> groups_;
  std::vector<RankState> ranks_;
  std::vector<Rank> silent_relays_;
};

}  // namespace roundel
