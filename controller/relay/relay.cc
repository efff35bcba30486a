#include "controller/relay/relay.h"

#include <algorithm>
#include <utility>

#include "base/overloaded.h"

namespace roundel {
namespace {

bool needs_every_rank(const Descriptor& descriptor) {
  return descriptor.set == SetId::world && descriptor.kind <= Kind::barrier;
}

}  // namespace

Relay::Relay(const RelayGroup& group, std::size_t cache_capacity)
    : trunk_(group, cache_capacity), clients_(group.size()) {}

void Relay::send(RankMessage report, Duration now, Mail& mail) {
  pass_up(0, std::move(report), now, mail);
}

std::vector<CoordinatorMessage> Relay::receive(Rank from, std::span<const std::byte> message,
                                               Duration now, Mail& mail) {
  const Trunk::Take<CoordinatorMessage> take = [&](std::size_t member,
                                                   CoordinatorMessage decision) {
    pass_down(member, std::move(decision), now, mail);
  };
  for (wire::Reader in(message); !in.empty();) {
    if (from == kCoordinatorRank) {
      trunk_.read(in, take);
    } else {
      pass_up(member_of(from), clients_[member_of(from)].decoder.decode(in), now, mail);
    }
  }
  return std::exchange(own_, {});
}

void Relay::cut(Duration now, Mail& mail) {
  if (!is_bypassed_) send(RelayLinkLost{}, now, mail);
}

std::optional<Duration> Relay::deadline() const {
  std::optional<Duration> earliest;
  for (const Client& client : clients_) {
    if (client.held.empty()) continue;
    const Duration due = client.held.front().since + kPatience;
    earliest = std::min(earliest.value_or(due), due);
  }
  return earliest;
}

void Relay::release(Duration now, Mail& mail) {
  for (std::size_t member = 0; member < clients_.size(); ++member) {
    Client& client = clients_[member];
    while (!client.held.empty()) send_alone(member, take_held(client, now), mail);
  }
}

void Relay::pass_up(std::size_t member, RankMessage report, Duration now, Mail& mail) {
  Client& client = clients_[member];
  auto* const request = std::get_if<Request>(&report);
  if (request != nullptr && needs_every_rank(*request->descriptor) && is_in_step()) {
    client.held.push_back({std::move(*request), now});
    if (client.held.size() == 1) send_together(now, mail);
    return;
  }
  if (!client.held.empty() && !is_express(report)) release(now, mail);
  send_alone(member, report, mail);
  if (!is_in_step()) release(now, mail);
}

void Relay::send_together(Duration now, Mail& mail) {
  if (std::ranges::any_of(clients_, [](const Client& each) { return each.held.empty(); })) return;
  const Descriptor& first = *clients_.front().held.front().request.descriptor;
  const auto agrees = [&](const Client& each) {
    return *each.held.front().request.descriptor == first;
  };
  if (!std::ranges::all_of(clients_, agrees)) return release(now, mail);
  together_.clear();
  for (Client& client : clients_) together_.push_back(take_held(client, now));
  trunk_.write(together_, mail);
}

void Relay::send_alone(std::size_t member, const RankMessage& report, Mail& mail) {
  Client& client = clients_[member];
  std::visit(Overloaded{[&](const Request& request) {
                          const Descriptor& asked = *request.descriptor;
                          if (needs_every_rank(asked) || asked.kind == Kind::join) {
                            client.alone.insert(request.id);
                          }
                        },
                        // What it has asked for before an abort gets no answer.
                        [&](AbortAck) { client.alone.clear(); }, [](const auto&) {}},
             report);
  trunk_.write(member, report, mail);
}

void Relay::pass_down(std::size_t member, CoordinatorMessage decision, Duration now, Mail& mail) {
  std::unordered_set<OperationId>& alone = clients_[member].alone;
  std::visit(Overloaded{[&](const Batch& batch) {
                          if (alone.empty()) return;
                          for (const OperationId id : batch.ids) alone.erase(id);
                        },
                        [&](const Rejection& rejection) { alone.erase(rejection.id); },
                        [&](const JoinResponse& response) { alone.erase(response.id); },
                        [](const auto&) {}},
             decision);
  if (member != 0) {
    mail.to(trunk_.group()[member]).write(decision);
  } else if (std::holds_alternative<Bypass>(decision)) {
    is_bypassed_ = true;
    release(now, mail);
  } else {
    own_.push_back(std::move(decision));
  }
}

Request Relay::take_held(Client& client, Duration now) {
  Held held = std::move(client.held.front());
  client.held.pop_front();
  held.request.age += now - held.since;
  return std::move(held.request);
}

bool Relay::is_in_step() const {
  const auto is_answered = [](const Client& client) { return client.alone.empty(); };
  return !is_bypassed_ && std::ranges::all_of(clients_, is_answered);
}

std::size_t Relay::member_of(Rank rank) const {
  const RelayGroup& group = trunk_.group();
  return static_cast<std::size_t>(std::ranges::lower_bound(group, rank) - group.begin());
}

}  // namespace roundel
