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
class Hub : NonMovable {
 public:
  Hub(Coordinator& coordinator, Rank ranks, const std::vector<RelayGroup>& relay_groups);

  /// Throws if the message is malformed.
  void receive(Rank from, std::span<const std::byte> message, Duration now, Mail& mail);
  /// `with_ages` is whether the times of the ranks' next requests matter.
  void send(std::vector<Envelope> envelopes, bool with_ages, Mail& mail);
  /// The relays that it has given up on for their silence, since the last call.
  std::vector<Rank> take_silent_relays() { return std::exchange(silent_relays_, {}); }

 private:
  struct Branch {
    Trunk trunk;
    std::vector<Envelope> outgoing;
    bool is_disbanded = false;

    [[nodiscard]] Rank relay() const { return trunk.group().front(); }
  };

  struct RankState {
    /// Null if the rank's messages go straight. A relay's own go on its trunk.
    Branch* branch = nullptr;
    RankMessageDecoder decoder;
    /// How many reports have come through the relay, and the decisions that are on that way.
    std::uint64_t heard = 0;
    Journal<CoordinatorMessage> journal;
  };

  void read_trunk(Branch& branch, wire::Reader& in, Duration now, Mail& mail);
  void flush(Branch& branch, Mail& mail);
  void bypass(Rank rank, Mail& mail);
  void disband(Branch& branch, Mail& mail);
  RankState& rank_state(Rank rank) { return ranks_.at(static_cast<std::size_t>(rank)); }

  Coordinator& coordinator_;
  std::vector<Branch> branches_;
  std::vector<RankState> ranks_;
  std::vector<Rank> silent_relays_;
};

}  // namespace roundel
