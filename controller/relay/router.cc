#include "controller/relay/router.h"

#include <algorithm>
#include <utility>

namespace roundel {
namespace {

void send_straight(Rank to, const CoordinatorMessage& decision, Mail& mail) {
  mail.to(to).write(decision);
}

}  // namespace

Hub::Hub(Coordinator& coordinator, Rank ranks, const std::vector<RelayGroup>& relay_groups)
    : coordinator_(coordinator), ranks_(static_cast<std::size_t>(ranks)) {
  branches_.reserve(relay_groups.size());
  for (const RelayGroup& group : relay_groups) {
    Branch& branch = branches_.emplace_back(Branch{.trunk = Trunk(group, /*cache_capacity=*/0)});
    for (const Rank rank : group) rank_state(rank).branch = &branch;
  }
}

void Hub::receive(Rank from, std::span<const std::byte> message, Duration now, Mail& mail) {
  RankState& sender = rank_state(from);
  wire::Reader in(message);
  if (sender.branch != nullptr && from == sender.branch->relay()) {
    return read_trunk(*sender.branch, in, now, mail);
  }
  while (!in.empty()) {
    RankMessage report = sender.decoder.decode(in);
    if (const auto* const ack = std::get_if<RelayAck>(&report)) {
      if (sender.branch != nullptr) sender.journal.acknowledge(ack->count);
    } else if (std::holds_alternative<RelayLinkLost>(report)) {
      if (sender.branch != nullptr) disband(*sender.branch, mail);
    } else {
      coordinator_.receive(from, std::move(report), now);
    }
  }
}

void Hub::send(std::vector<Envelope> envelopes, bool with_ages, Mail& mail) {
  std::vector<Branch*> busy;
  for (auto& [to, decision] : envelopes) {
    Branch* const branch = rank_state(to).branch;
    const auto* const heartbeat = std::get_if<CoordinatorHeartbeat>(&decision);
    const bool is_dismissal = std::holds_alternative<ShutdownNotice>(decision);
    if (branch != nullptr && to == branch->relay()) {
      const bool is_silent =
          heartbeat != nullptr && std::ranges::binary_search(heartbeat->silent, to);
      if (is_silent && !branch->is_disbanded) silent_relays_.push_back(to);
      if (is_silent || is_dismissal) disband(*branch, mail);
    } else if (branch == nullptr || is_dismissal || is_express(decision)) {
      // A goodbye must not be overtaken by the end of its rank's own link.
      if (is_dismissal) bypass(to, mail);
      if (branch != nullptr && heartbeat != nullptr)
        send_straight(to, RelayAck{rank_state(to).heard}, mail);
      send_straight(to, decision, mail);
      continue;
    }
    if (branch->outgoing.empty()) busy.push_back(branch);
    branch->outgoing.push_back({to, std::move(decision)});
  }
  for (Branch* const branch : busy) {
    branch->trunk.ask_for_ages(with_ages, mail);
    flush(*branch, mail);
  }
}

void Hub::read_trunk(Branch& branch, wire::Reader& in, Duration now, Mail& mail) {
  bool is_cut = false;
  const Trunk::Take<RankMessage> take = [&](std::size_t member, RankMessage report) {
    const Rank author = branch.trunk.group()[member];
    if (std::holds_alternative<RelayLinkLost>(report)) {
      is_cut = true;
    } else if (rank_state(author).branch !=
               nullptr) {  // After a bypass, its author sends it again.
      ++rank_state(author).heard;
      coordinator_.receive(author, std::move(report), now);
    }
  };
  while (!in.empty()) branch.trunk.read(in, take);
  if (is_cut) disband(branch, mail);
}

void Hub::flush(Branch& branch, Mail& mail) {
  branch.trunk.write(branch.outgoing, mail);
  for (auto& [to, decision] : branch.outgoing) {
    if (to != branch.relay()) rank_state(to).journal.keep(std::move(decision));
  }
  branch.outgoing.clear();
}

void Hub::bypass(Rank rank, Mail& mail) {
  RankState& bypassed = rank_state(rank);
  if (bypassed.branch == nullptr) return;
  flush(*std::exchange(bypassed.branch, nullptr), mail);
  send_straight(rank, Bypass{.received = bypassed.heard, .next = bypassed.journal.first()}, mail);
  for (const CoordinatorMessage& decision : bypassed.journal.take())
    send_straight(rank, decision, mail);
}

void Hub::disband(Branch& branch, Mail& mail) {
  if (std::exchange(branch.is_disbanded, true)) return;
  for (const Rank rank : std::span(branch.trunk.group()).subspan(1)) bypass(rank, mail);
  branch.outgoing.push_back({branch.relay(), Bypass{}});
  flush(branch, mail);
}

}  // namespace roundel
