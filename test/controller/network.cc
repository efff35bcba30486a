#include "test/controller/network.h"

#include <utility>

namespace roundel::simulation {

Network::Network(const Topology& topology, Coordinator& coordinator, std::size_t cache_capacity,
                 Dice& dice)
    : dice_(dice),
      coordinator_(coordinator),
      hub_(coordinator, topology.size(), form_relay_groups(topology, 1)) {
  const std::vector<RelayGroup> relay_groups = form_relay_groups(topology, 1);
  for (const Rank rank : ranks_below(topology.size())) {
    const RelayGroup group = relay_group_of(rank, relay_groups);
    stations_.push_back({group, Uplink::create(rank, group, cache_capacity)});
  }
}

std::optional<Rank> Network::relay_of(Rank rank) const {
  const RelayGroup& group = stations_[static_cast<std::size_t>(rank)].group;
  return group.empty() || group.front() == rank ? std::nullopt : std::optional(group.front());
}

void Network::send(Rank from, std::vector<RankMessage> reports, Duration now) {
  for (RankMessage& report : reports) station(from).uplink->send(std::move(report), now, mail_);
  post(from);
}

void Network::send(std::vector<Envelope> envelopes) {
  // Now and then, a relay seems to have stopped.
  if (const auto relay = relay_of(envelopes.front().to); relay && dice_.one_in(40)) {
    envelopes.insert(envelopes.begin() + dice_.below(std::ssize(envelopes)),
                     {*relay, CoordinatorHeartbeat{{*relay}}});
  }
  // One at a time, they can be overtaken anywhere. Together, a relay's are merged.
  const bool together = dice_.one_in(2);
  while (!envelopes.empty()) {
    const auto end = together ? envelopes.end() : envelopes.begin() + 1;
    hub_.send({envelopes.begin(), end}, /*with_ages=*/dice_.one_in(2), mail_);
    envelopes.erase(envelopes.begin(), end);
    post_from_hub();
  }
}

void Network::hang_up(Rank rank) {
  station(rank).up.closed = true;
  if (rank != kCoordinatorRank) return;
  for (Station& other : stations_) other.down.closed = true;
}

bool Network::release(Rank rank, Duration now) {
  if (!station(rank).uplink->deadline()) return false;
  station(rank).uplink->release(now, mail_);
  post(rank);
  return true;
}

bool Network::deliver_to_coordinator(Rank from, Duration now) {
  Link& link = station(from).up;
  if (link.ends()) {
    coordinator_.lost(from, "closed");
    return true;
  }
  if (link.messages.empty()) return false;
  hub_.receive(from, link.messages.front(), now, mail_);
  link.messages.pop_front();
  post_from_hub();
  return true;
}

bool Network::deliver_from_coordinator(Rank to, ControllerClient& member, Duration now) {
  if (!station(to).down.ends()) return deliver(station(to).down, kCoordinatorRank, to, member, now);
  member.lost(kCoordinatorRank, "closed");
  return true;
}

bool Network::deliver_to_relay(Rank from, ControllerClient& relay, Duration now) {
  return deliver(station(from).to_relay, from, station(from).group.front(), relay, now);
}

bool Network::deliver_from_relay(Rank to, ControllerClient& member, Duration now) {
  return deliver(station(to).from_relay, station(to).group.front(), to, member, now);
}

bool Network::deliver(Link& link, Rank from, Rank to, ControllerClient& member, Duration now) {
  if (link.messages.empty()) return false;
  // Now and then, a link within a party breaks, and only the reading end notices.
  if (from != kCoordinatorRank && (link.is_cut || dice_.one_in(200))) {
    link.messages.clear();
    if (!std::exchange(link.is_cut, true)) station(to).uplink->cut(now, mail_);
    post(to);
    return true;
  }
  for (CoordinatorMessage& decision :
       station(to).uplink->receive(from, link.messages.front(), now, mail_)) {
    member.receive(std::move(decision), now);
  }
  link.messages.pop_front();
  post(to);
  if (dice_.one_in(30)) release(to, now);
  return true;
}

void Network::post_from_hub() {
  mail_.deliver([&](Rank to, wire::Bytes message) {
    station(to).down.messages.push_back(std::move(message));
  });
}

void Network::post(Rank from) {
  mail_.deliver([&](Rank to, wire::Bytes message) {
    Link& within_party = relay_of(from) ? station(from).to_relay : station(to).from_relay;
    (to == kCoordinatorRank ? station(from).up : within_party)
        .messages.push_back(std::move(message));
  });
}

}  // namespace roundel::simulation
