#include "test/controller/network.h"

#include <utility>

namespace roundel::simulation {

Network::Network(const Topology& topology, Coordinator& coordinator, std::size_t cache_capacity,
                 Random& random)
    : random_(random),
      coordinator_(coordinator),
      router_(coordinator, topology.size(), form_relay_groups(topology, 1)) {
  const std::vector<RelayGroup> relay_groups = form_relay_groups(topology, 1);
  for (const Rank rank : ranks_below(topology.size())) {
    const RelayGroup group = relay_group_of(rank, relay_groups);
    links_.push_back({group, Uplink::create(rank, group, cache_capacity)});
  }
}

std::optional<Rank> Network::relay_of(Rank rank) const {
  const RelayGroup& group = links_[static_cast<std::size_t>(rank)].group;
  return group.empty() || group.front() == rank ? std::nullopt : std::optional(group.front());
}

void Network::send(Rank from, std::vector<RankMessage> messages, Duration now) {
  for (RankMessage& message : messages)
    links_of(from).uplink->send(std::move(message), now, sends_);
  post(from);
}

void Network::send(std::vector<Envelope> envelopes) {
  // Now and then, a relay seems to have stopped.
  if (const auto relay = relay_of(envelopes.front().to); relay && random_.one_in(40)) {
    envelopes.insert(envelopes.begin() + random_.below(std::ssize(envelopes)),
                     {*relay, CoordinatorHeartbeat{{*relay}}});
  }
  // Messages sent one at a time can be overtaken anywhere. Sent together, a group's are merged.
  const bool together = random_.one_in(2);
  while (!envelopes.empty()) {
    const auto end = together ? envelopes.end() : envelopes.begin() + 1;
    router_.send({envelopes.begin(), end}, /*with_ages=*/random_.one_in(2), sends_);
    envelopes.erase(envelopes.begin(), end);
    post_from_router();
  }
}

void Network::hang_up(Rank rank) {
  links_of(rank).up.closed = true;
  if (rank != kCoordinatorRank) return;
  for (RankLinks& other : links_) other.down.closed = true;
}

bool Network::release(Rank rank, Duration now) {
  if (!links_of(rank).uplink->deadline()) return false;
  links_of(rank).uplink->release(now, sends_);
  post(rank);
  return true;
}

bool Network::deliver_to_coordinator(Rank from, Duration now) {
  Link& link = links_of(from).up;
  if (link.ends()) {
    coordinator_.lost(from, "closed");
    return true;
  }
  if (link.messages.empty()) return false;
  router_.receive(from, link.messages.front(), now, sends_);
  link.messages.pop_front();
  post_from_router();
  return true;
}

bool Network::deliver_from_coordinator(Rank to, ControllerClient& client, Duration now) {
  if (!links_of(to).down.ends())
    return deliver(links_of(to).down, kCoordinatorRank, to, client, now);
  client.lost(kCoordinatorRank, "closed");
  return true;
}

bool Network::deliver_to_relay(Rank from, ControllerClient& relay, Duration now) {
  return deliver(links_of(from).to_relay, from, links_of(from).group.front(), relay, now);
}

bool Network::deliver_from_relay(Rank to, ControllerClient& client, Duration now) {
  return deliver(links_of(to).from_relay, links_of(to).group.front(), to, client, now);
}

bool Network::deliver(Link& link, Rank from, Rank to, ControllerClient& client, Duration now) {
  if (link.messages.empty()) return false;
  // Now and then, a link within a relay group breaks, and only the reading end notices.
  if (from != kCoordinatorRank && (link.is_cut || random_.one_in(200))) {
    link.messages.clear();
    if (!std::exchange(link.is_cut, true)) links_of(to).uplink->link_lost(now, sends_);
    post(to);
    return true;
  }
  for (CoordinatorMessage& message :
       links_of(to).uplink->receive(from, link.messages.front(), now, sends_)) {
    client.receive(std::move(message), now);
  }
  link.messages.pop_front();
  post(to);
  if (random_.one_in(30)) release(to, now);
  return true;
}

void Network::post_from_router() {
  sends_.deliver(
      [&](Rank to, wire::Bytes bytes) { links_of(to).down.messages.push_back(std::move(bytes)); });
}

void Network::post(Rank from) {
  sends_.deliver([&](Rank to, wire::Bytes bytes) {
    Link& within_group = relay_of(from) ? links_of(from).to_relay : links_of(to).from_relay;
    (to == kCoordinatorRank ? links_of(from).up : within_group)
        .messages.push_back(std::move(bytes));
  });
}

}  // namespace roundel::simulation
