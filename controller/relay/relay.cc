#include "controller/relay/relay.h"

#include <algorithm>
#include <utility>

#include "base/overloaded.h"

namespace roundel {
namespace {

bool needs_every_rank(const Descriptor& descriptor) {
  return has_all_ranks(descriptor.set) && is_collective(descriptor.kind);
}

}  // namespace

Relay::Relay(const RelayGroup& group, std::size_t cache_capacity)
    : codec_(group, cache_capacity), members_(group.size()) {}

void Relay::send(RankMessage message, Duration now, SendQueue& sends) {
  forward_up(0, std::move(message), now, sends);
}

std::vector<CoordinatorMessage> Relay::receive(Rank from, std::span<const std::byte> bytes,
                                               Duration now, SendQueue& sends) {
  const GroupCodec::Handler<CoordinatorMessage> handle = [&](std::size_t member,
                                                             CoordinatorMessage message) {
    forward_down(member, std::move(message), now, sends);
  };
  for (wire::Reader in(bytes); !in.empty();) {
    if (from == kCoordinatorRank) {
      codec_.read(in, handle);
    } else {
      forward_up(member_of(from), members_[member_of(from)].decoder.decode(in), now, sends);
    }
  }
  return std::exchange(own_, {});
}

void Relay::link_lost(Duration now, SendQueue& sends) {
  if (!is_bypassed_) send(RelayLinkLost{}, now, sends);
}

std::optional<Duration> Relay::deadline() const {
  std::optional<Duration> earliest;
  for (const MemberState& state : members_) {
    if (state.held.empty()) continue;
    const Duration due = state.held.front().since + kMaxHoldTime;
    earliest = std::min(earliest.value_or(due), due);
  }
  return earliest;
}

void Relay::release(Duration now, SendQueue& sends) {
  for (std::size_t member = 0; member < members_.size(); ++member) {
    MemberState& state = members_[member];
    while (!state.held.empty()) send_unmerged(member, take_held(state, now), sends);
  }
}

void Relay::forward_up(std::size_t member, RankMessage message, Duration now, SendQueue& sends) {
  MemberState& state = members_[member];
  auto* const request = std::get_if<Request>(&message);
  if (request != nullptr && needs_every_rank(*request->descriptor) && is_synchronized()) {
    state.held.push_back({std::move(*request), now});
    if (state.held.size() == 1) send_merged(now, sends);
    return;
  }
  if (!state.held.empty() && !skips_relay(message)) release(now, sends);
  send_unmerged(member, message, sends);
  if (!is_synchronized()) release(now, sends);
}

void Relay::send_merged(Duration now, SendQueue& sends) {
  if (std::ranges::any_of(members_, [](const MemberState& each) { return each.held.empty(); }))
    return;
  const Descriptor& first = *members_.front().held.front().request.descriptor;
  const auto agrees = [&](const MemberState& each) {
    return *each.held.front().request.descriptor == first;
  };
  if (!std::ranges::all_of(members_, agrees)) return release(now, sends);
  merged_.clear();
  for (MemberState& state : members_) merged_.push_back(take_held(state, now));
  codec_.write(merged_, sends);
}

void Relay::send_unmerged(std::size_t member, const RankMessage& message, SendQueue& sends) {
  MemberState& state = members_[member];
  std::visit(Overloaded{[&](const Request& request) {
                          const Descriptor& asked = *request.descriptor;
                          if (needs_every_rank(asked) || asked.kind == Kind::join) {
                            state.unmerged.insert(request.id);
                          }
                        },
                        // Requests from before an abort get no answer.
                        [&](AbortAck) { state.unmerged.clear(); }, [](const auto&) {}},
             message);
  codec_.write(member, message, sends);
}

void Relay::forward_down(std::size_t member, CoordinatorMessage message, Duration now,
                         SendQueue& sends) {
  std::unordered_set<OperationId>& unmerged = members_[member].unmerged;
  std::visit(Overloaded{[&](const Batch& batch) {
                          if (unmerged.empty()) return;
                          for (const OperationId id : batch.ids) unmerged.erase(id);
                        },
                        [&](const Rejection& rejection) { unmerged.erase(rejection.id); },
                        [&](const JoinResponse& response) { unmerged.erase(response.id); },
                        [](const auto&) {}},
             message);
  if (member != 0) {
    sends.to(codec_.group()[member]).write(message);
  } else if (std::holds_alternative<Bypass>(message)) {
    is_bypassed_ = true;
    release(now, sends);
  } else {
    own_.push_back(std::move(message));
  }
}

Request Relay::take_held(MemberState& state, Duration now) {
  Held held = std::move(state.held.front());
  state.held.pop_front();
  held.request.age += now - held.since;
  return std::move(held.request);
}

bool Relay::is_synchronized() const {
  const auto is_answered = [](const MemberState& state) { return state.unmerged.empty(); };
  return !is_bypassed_ && std::ranges::all_of(members_, is_answered);
}

std::size_t Relay::member_of(Rank rank) const {
  const RelayGroup& group = codec_.group();
  return static_cast<std::size_t>(std::ranges::lower_bound(group, rank) - group.begin());
}

}  // namespace roundel
