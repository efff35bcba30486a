#include "controller/relay/router.h"

#include <algorithm>

namespace roundel {
namespace {

void send_directly(Rank to, const CoordinatorMessage& message, SendQueue& sends) {
  sends.to(to).write(message);
}

}  // namespace

RelayRouter::RelayRouter(Coordinator& coordinator, Rank ranks,
                         const std::vector<RelayGroup>& relay_groups)
    : coordinator_(coordinator), ranks_(static_cast<std::size_t>(ranks)) {
  groups_.reserve(relay_groups.size());
  for (const RelayGroup& members : relay_groups) {
    GroupState& group =
        groups_.emplace_back(GroupState{.codec = GroupCodec(members, /*cache_capacity=*/0)});
    for (const Rank rank : members) rank_state(rank).group = &group;
  }
}

void RelayRouter::receive(Rank from, std::span<const std::byte> bytes, Duration now,
                          SendQueue& sends) {
  RankState& sender = rank_state(from);
  wire::Reader in(bytes);
  if (sender.group != nullptr && from == sender.group->relay()) {
    return receive_from_relay(*sender.group, in, now, sends);
  }
  while (!in.empty()) {
    RankMessage message = sender.decoder.decode(in);
    if (const auto* const ack = std::get_if<RelayAck>(&message)) {
      if (sender.group != nullptr) sender.unacked.acknowledge(ack->count);
    } else if (std::holds_alternative<RelayLinkLost>(message)) {
      if (sender.group != nullptr) bypass_group(*sender.group, sends);
    } else {
      coordinator_.receive(from, std::move(message), now);
    }
  }
}

void RelayRouter::send(std::vector<Envelope> envelopes, bool with_ages, SendQueue& sends) {
  std::vector<GroupState*> busy;
  for (auto& [to, message] : envelopes) {
    GroupState* const group = rank_state(to).group;
    const auto* const heartbeat = std::get_if<CoordinatorHeartbeat>(&message);
    const bool is_shutdown = std::holds_alternative<ShutdownNotice>(message);
    if (group != nullptr && to == group->relay()) {
      const bool is_silent =
          heartbeat != nullptr && std::ranges::binary_search(heartbeat->silent, to);
      if (is_silent && !group->is_bypassed) silent_relays_.push_back(to);
      if (is_silent || is_shutdown) bypass_group(*group, sends);
    } else if (group == nullptr || is_shutdown || skips_relay(message)) {
      // Bypass first, so that the `ShutdownAck` arrives before the rank's own connection closes.
      if (is_shutdown) bypass(to, sends);
      if (group != nullptr && heartbeat != nullptr)
        send_directly(to, RelayAck{rank_state(to).received}, sends);
      send_directly(to, message, sends);
      continue;
    }
    if (group->outgoing.empty()) busy.push_back(group);
    group->outgoing.push_back({to, std::move(message)});
  }
  for (GroupState* const group : busy) {
    group->codec.ask_for_ages(with_ages, sends);
    flush(*group, sends);
  }
}

void RelayRouter::receive_from_relay(GroupState& group, wire::Reader& in, Duration now,
                                     SendQueue& sends) {
  bool is_link_lost = false;
  const GroupCodec::Handler<RankMessage> handle = [&](std::size_t member, RankMessage message) {
    const Rank author = group.codec.group()[member];
    if (std::holds_alternative<RelayLinkLost>(message)) {
      is_link_lost = true;
    } else if (rank_state(author).group != nullptr) {  // After a bypass, the author resends it.
      ++rank_state(author).received;
      coordinator_.receive(author, std::move(message), now);
    }
  };
  while (!in.empty()) group.codec.read(in, handle);
  if (is_link_lost) bypass_group(group, sends);
}

void RelayRouter::flush(GroupState& group, SendQueue& sends) {
  group.codec.write(group.outgoing, sends);
  for (auto& [to, message] : group.outgoing) {
    if (to != group.relay()) rank_state(to).unacked.keep(std::move(message));
  }
  group.outgoing.clear();
}

void RelayRouter::bypass(Rank rank, SendQueue& sends) {
  RankState& bypassed = rank_state(rank);
  if (bypassed.group == nullptr) return;
  flush(*std::exchange(bypassed.group, nullptr), sends);
  send_directly(rank, Bypass{.received = bypassed.received, .next = bypassed.unacked.first()},
                sends);
  for (const CoordinatorMessage& message : bypassed.unacked.take())
    send_directly(rank, message, sends);
}

void RelayRouter::bypass_group(GroupState& group, SendQueue& sends) {
  if (std::exchange(group.is_bypassed, true)) return;
  for (const Rank rank : std::span(group.codec.group()).subspan(1)) bypass(rank, sends);
  group.outgoing.push_back({group.relay(), Bypass{}});
  flush(group, sends);
}

}  // namespace roundel
