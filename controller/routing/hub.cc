#include "controller/routing/hub.h"

#include <utility>

namespace roundel {

Hub::Hub(Coordinator& coordinator, Rank ranks, const std::vector<Party>& parties)
    : coordinator_(coordinator), lines_(static_cast<std::size_t>(ranks)) {
  branches_.reserve(parties.size());
  for (const Party& party : parties) {
    Branch& branch = branches_.emplace_back(Branch{.trunk = Trunk(party, /*cache_capacity=*/0)});
    for (const Rank rank : party)
      line(rank) = {.branch = &branch, .is_relayed = rank != party.front()};
  }
}

void Hub::receive(Rank from, std::span<const std::byte> message, Duration now) {
  Line& sender = line(from);
  wire::Reader in(message);
  if (sender.branch != nullptr && from == sender.branch->trunk.party().front()) {
    Trunk& trunk = sender.branch->trunk;
    const Trunk::Take<Report> take = [&](std::size_t member, Report report) {
      take_relayed(trunk.party()[member], std::move(report), now);
    };
    while (!in.empty()) trunk.read(in, take);
    return;
  }
  while (!in.empty()) {
    Report report = sender.decoder.decode(in);
    if (sender.is_relayed && !is_express(report)) {
      sender.early.push_back(std::move(report));
    } else {
      coordinator_.receive(from, std::move(report), now);
    }
  }
}

void Hub::lost(Rank rank, std::string_view evidence) {
  if (line(rank).is_relayed) {
    line(rank).ending = evidence;
  } else {
    coordinator_.lost(rank, evidence);
  }
}

void Hub::send(std::vector<Envelope> envelopes, bool with_ages, Mail& mail) {
  std::vector<Branch*> busy;
  for (Envelope& envelope : envelopes) {
    Branch* const branch = line(envelope.to).branch;
    const bool is_for_relay = branch != nullptr && envelope.to == branch->trunk.party().front();
    if (!is_for_relay &&
        (branch == nullptr || branch->is_closed || is_express(envelope.decision))) {
      wire::Writer out = mail.to(envelope.to);
      encode_decision(envelope.decision, out);
      continue;
    }
    branch->is_closed |= is_for_relay && std::holds_alternative<Dismissal>(envelope.decision);
    if (branch->outgoing.empty()) busy.push_back(branch);
    branch->outgoing.push_back(std::move(envelope));
  }
  for (Branch* const branch : busy) {
    branch->trunk.ask_for_ages(with_ages, mail);
    branch->trunk.write(branch->outgoing, mail);
    branch->outgoing.clear();
  }
}

void Hub::take_relayed(Rank from, Report report, Duration now) {
  if (!std::holds_alternative<Bypass>(report))
    return coordinator_.receive(from, std::move(report), now);
  Line& sender = line(from);
  sender.is_relayed = false;
  for (Report& early : std::exchange(sender.early, {}))
    coordinator_.receive(from, std::move(early), now);
  if (sender.ending) coordinator_.lost(from, *sender.ending);
}

}  // namespace roundel
