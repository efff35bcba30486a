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

/// The coordinator's end of every `Uplink`. It routes each rank's messages directly or through the
/// rank's relay. It bypasses the relay for good when the rank or the relay shuts down, the relay
/// falls silent, or a link within the group closes. A state machine. Not thread-safe.
class RelayRouter : NonMovable {
 public:
  RelayRouter(Coordinator& coordinator, Rank ranks, const std::vector<RelayGroup>& relay_groups);

  /// Throws if the message is malformed.
  void receive(Rank from, std::span<const std::byte> bytes, Duration now, SendQueue& sends);
  /// `with_ages` says whether relays should report the age of each request, which profiling needs.
  void send(std::vector<Envelope> envelopes, bool with_ages, SendQueue& sends);
  /// Returns the relays that were bypassed for their silence since the last call.
  std::vector<Rank> take_silent_relays() { return std::exchange(silent_relays_, {}); }

 private:
  struct GroupState {
    GroupCodec codec;
    std::vector<Envelope> outgoing;
    bool is_bypassed = false;

    [[nodiscard]] Rank relay() const { return codec.group().front(); }
  };

  struct RankState {
    /// Null if the rank talks to the coordinator directly. A relay's own messages use its group's
    /// codec.
    GroupState* group = nullptr;
    RankMessageDecoder decoder;
    /// How many of the rank's messages have arrived through the relay.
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
