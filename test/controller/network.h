#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "controller/client.h"
#include "controller/relay/router.h"
#include "controller/relay/uplink.h"
#include "test/controller/schedule.h"

namespace roundel::simulation {

/// The links of a simulated job, with the real uplinks and router at their ends. A message moves
/// only in a `deliver` call, which returns whether there was one to deliver.
class Network {
 public:
  Network(const Topology& topology, Coordinator& coordinator, std::size_t cache_capacity,
          Random& random);

  /// Returns nothing for a rank that is a relay or has none.
  [[nodiscard]] std::optional<Rank> relay_of(Rank rank) const;

  void send(Rank from, std::vector<RankMessage> messages, Duration now);
  void send(std::vector<Envelope> envelopes);
  void hang_up(Rank rank);
  /// Makes a relay pass on what it is holding.
  bool release(Rank rank, Duration now);

  bool deliver_to_coordinator(Rank from, Duration now);
  bool deliver_from_coordinator(Rank to, ControllerClient& client, Duration now);
  bool deliver_to_relay(Rank from, ControllerClient& relay, Duration now);
  bool deliver_from_relay(Rank to, ControllerClient& client, Duration now);

 private:
  /// One direction of a link.
  struct Link {
    std::deque<wire::Bytes> messages;
    bool closed = false;
    bool is_cut = false;

    /// Returns true once, when the link is closed and its last message has been delivered.
    bool ends() { return messages.empty() && std::exchange(closed, false); }
  };

  struct RankLinks {
    RelayGroup group;
    std::unique_ptr<Uplink> uplink;
    Link up;
    Link down;
    Link to_relay;
    Link from_relay;
  };

  bool deliver(Link& link, Rank from, Rank to, ControllerClient& client, Duration now);
  void post(Rank from);
  void post_from_router();
  RankLinks& links_of(Rank rank) { return links_[static_cast<std::size_t>(rank)]; }

  Random& random_;
  Coordinator& coordinator_;
  RelayRouter router_;
  std::vector<RankLinks> links_;
  SendQueue sends_;
};

}  // namespace roundel::simulation
