#include "controller/coordinator.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/overloaded.h"
#include "base/wire.h"
#include "controller/agreement.h"
#include "controller/deadlock.h"
#include "controller/error_messages.h"
#include "controller/fusion.h"

namespace roundel {
namespace {

Error set_removed() {
  return invalid_argument("its process set was removed");
}

/// Clients validate their own requests. This checks only what the coordinator's indexing relies on.
void check_well_formed(const Descriptor& descriptor, const ProcessSet& set, Rank from) {
  const auto is_scalar = [](const TensorType& type) { return type.shape.empty(); };
  const bool is_pair = set.size() == 2 && set.ranks.front() < set.ranks.back();
  const bool has_ends =
      descriptor.is_from_any_rank()
          ? descriptor.receiver() == from && descriptor.root == from && set.size() > 1
          : is_pair && set.contains(descriptor.root);
  if (!set.contains(from) || (descriptor.kind == Kind::send_recv && !has_ends) ||
      (has_uneven_rows(descriptor.kind) && std::ranges::any_of(descriptor.tensors, is_scalar)) ||
      (descriptor.kind == Kind::alltoall && descriptor.splits.size() != set.size())) {
    throw wire::malformed("a request does not fit its process set");
  }
}

}  // namespace

Coordinator::Coordinator(Topology topology, SetRegistry sets, Settings settings, Observer observer)
    : topology_(std::move(topology)),
      sets_(std::move(sets)),
      settings_(std::move(settings)),
      observer_(std::move(observer)),
      peers_(static_cast<std::size_t>(topology_.size())),
      states_(topology_, observer_.ask_for_state) {}

void Coordinator::receive(Rank from, RankMessage message, Duration now) {
  Peer& sender = peer(from);
  if (sender.state != State::gone) hear_from(sender, now);
  if (sender.state == State::gone) return;
  std::visit(
      Overloaded{
          [&](Request& request) { accept(from, std::move(request), now); },
          [&](const Blocked& blocked) {
            if (Entry* entry = requests_.find(from, blocked.id)) {
              entry->slots[entry->set->index_of(from)].blocked = true;
              sender.last_active = now;
            }
          },
          [&](const NearTimeout& near) {
            if (const Entry* entry = requests_.find(from, near.id)) {
              states_.refresh(entry->missing(), entry->since, now);
            }
          },
          [&](const Cancel& request) { cancel(from, request, now); },
          [&](const Abort& event) { abort(event.error); }, [&](AbortAck) { sender.stale = false; },
          [&](ShutdownRequest) { leave(from); }, [&](ShutdownAck) { mark_gone(from); },
          [&](const GpuProgress& progress) { record(from, progress, now); },
          [&](const VoteExit& exit) { broadcast(terms_.on_exit(exit)); },
          [&](const VoteRecall& recall) { broadcast(terms_.on_recall(recall)); },
          [&](const LinkLost& link) { suspect_link(from, link, now); },
          [&](GroupExit exit) { exit_group(from, exit.group); },
          [&](GroupDeadline deadline) {
            groups_.extend_deadline(deadline.group, std::chrono::seconds(deadline.seconds));
          },
          [&](const Halt& event) { halt(event.error); }, [](Heartbeat) {},
          [](RelayAck) { throw wire::malformed("a RelayAck has come through a relay"); },
          [](RelayLinkLost) { throw wire::malformed("a RelayLinkLost has got past the router"); }},
      message);
}

void Coordinator::receive(Rank from, RankState state, Duration now) {
  if (state.has_active_thread) peer(from).last_active = now;
  states_.record(from, std::move(state), now);
}

void Coordinator::lost(Rank rank, std::string_view reason) {
  if (peer(rank).state != State::gone) halt(errors::died(topology_, rank, reason));
}

std::optional<std::string> Coordinator::tick(Duration now) {
  CoordinatorHeartbeat heartbeat;
  for (Rank rank = 0; rank < topology_.size(); ++rank) {
    const bool is_silent = now - peer(rank).last_heard > kSilence;
    if (peer(rank).state != State::gone && is_silent) heartbeat.silent.push_back(rank);
    if (peer(rank).is_stuck) heartbeat.stuck.push_back(rank);
  }
  broadcast(heartbeat);
  check_heartbeats(now);
  if (auto warning = check_plans(now)) return warning;
  if (requests_.empty()) return std::nullopt;
  check_deadlock(now);
  return check_stalls(now);
}

std::vector<Envelope> Coordinator::take_messages() {
  commit_agreed();
  if (std::exchange(was_votable_, false) && is_idle()) broadcast(terms_.on_idle());
  return std::exchange(out_, {});
}

bool Coordinator::is_idle() const {
  return requests_.empty() && agreed_.empty() && departed_.empty() && !aborted_ && !halted_;
}

bool Coordinator::finished() const {
  return std::ranges::all_of(peers_, [](const Peer& p) { return p.state == State::gone; });
}

std::string Coordinator::describe_missing_calls() {
  const std::vector<Entry*> entries = requests_.open_entries();
  return errors::missing_calls(topology_,
                               std::vector<const Entry*>(entries.begin(), entries.end()));
}

void Coordinator::resume(Duration pause, Duration now) {
  for (Peer& each : peers_) forgive_pause(each, pause, now);
}

/// A link is also silent while the rank at its other end is stopped.
void Coordinator::forgive_pause(Peer& paused, Duration pause, Duration now) const {
  if (!settings_.peer_timeout || pause <= *settings_.peer_timeout / 2) return;
  paused.resumed_at = now;
  paused.link_error.reset();
}

void Coordinator::hear_from(Peer& sender, Duration now) {
  forgive_pause(sender, now - std::exchange(sender.last_heard, now), now);
  if (sender.link_error) halt(*sender.link_error);
}

void Coordinator::suspect_link(Rank from, const LinkLost& link, Duration now) {
  if (link.peer >= topology_.size()) throw wire::malformed("a lost link leads to no rank");
  Peer& other = peer(link.peer);
  const Error error = errors::link_lost(topology_, from, link.peer, link.symptom);
  if (other.state == State::gone) return halt(error);
  // A rank that has just resumed needs time to answer.
  if (other.resumed_at && now - *other.resumed_at < settings_.peer_timeout.value_or(now) / 2)
    return;
  if (!other.link_error) other.link_error = error;
}

void Coordinator::accept(Rank from, Request request, Duration now) {
  Peer& sender = peer(from);
  // Drop the request. The client fails it when the abort or the shutdown notice arrives.
  if (sender.stale || sender.state != State::active) return;
  sender.last_active = now;
  if (observer_.on_request) observer_.on_request(from, request);

  const auto reject = [&](const Error& error) {
    out_.push_back({from, Rejection{request.id, error}});
  };
  SharedSet set = sets_.find(request.descriptor->set);
  if (!set) return reject(set_removed());
  const Descriptor& asked = *request.descriptor;
  if ((asked.kind == Kind::send_recv && !asked.is_from_any_rank()) ||
      asked.kind == Kind::add_group) {
    if (!std::ranges::includes(set->ranks, asked.members)) {
      throw wire::malformed("a request names ranks outside its set");
    }
    set = subset_of(*set, asked.members);
  }
  check_well_formed(asked, *set, from);
  if (const auto error = find_absence(asked, *set)) return reject(*error);
  requests_.add(set, from, std::move(request), now, complete_, out_);
  for (Entry& entry : complete_) {
    if (observer_.on_complete) observer_.on_complete(entry, now);
    resolve(std::move(entry));
  }
  complete_.clear();
}

void Coordinator::cancel(Rank from, const Cancel& cancel, Duration now) {
  Entry* const entry = requests_.find(from, cancel.id);
  if (entry == nullptr) return;
  const Error error = errors::cancelled(topology_, *entry, from, cancel.reason);
  entry->fail(states_.explain(error, entry->since, now), out_);
}

void Coordinator::record(Rank from, const GpuProgress& progress, Duration now) {
  peer(from).is_stuck = progress.is_stuck;
  if (peer(from).stale) return;
  for (const LaunchLog& log : progress.logs) {
    const auto monitor = plans_.find(log.set);
    if (monitor == plans_.end()) continue;  // The set has been removed.
    if (const auto error = monitor->second.record(from, log, now)) return abort(*error);
  }
}

void Coordinator::resolve(Entry entry) {
  if (const auto mismatch = find_mismatch(entry, topology_)) return entry.fail(*mismatch, out_);
  const Kind kind = entry.descriptor()->kind;
  if (moves_data(kind) || kind == Kind::barrier) return agreed_.push_back(std::move(entry));

  commit_agreed();
  if (kind == Kind::join) {
    for (std::size_t member = 0; member < entry.slots.size(); ++member) {
      const Entry::Slot& slot = entry.slots[member];
      if (!slot.joined)
        out_.push_back({entry.set->ranks[member], JoinResponse{slot.request.id, entry.latest}});
    }
    return;
  }
  if (kind == Kind::reset) {
    aborted_ = false;
    requests_.forget_failures();
    for (std::size_t member = 0; member < entry.slots.size(); ++member) {
      out_.push_back({entry.set->ranks[member], ResetResponse{entry.slots[member].request.id}});
    }
    return;
  }
  try {
    kind == Kind::add_group ? add_group(entry) : change_sets(entry);
  } catch (const Error& error) {
    entry.fail(error, out_);
  }
}

void Coordinator::change_sets(const Entry& entry) {
  const Descriptor& change = *entry.descriptor();
  if (change.kind == Kind::add_set) {
    sets_.add(change.members);
  } else {
    const SetId removed = sets_.remove(change.members)->id;
    plans_.erase(removed);
    requests_.close(
        [=](const Entry& open) {
          return open.set->id == removed ? std::optional(set_removed()) : std::nullopt;
        },
        out_);
  }
  for (std::size_t member = 0; member < entry.slots.size(); ++member) {
    out_.push_back({entry.set->ranks[member],
                    SetChange{entry.slots[member].request.id, change.kind, change.members}});
  }
}

void Coordinator::add_group(const Entry& entry) {
  const std::vector<Rank>& ranks = entry.set->ranks;
  const SetId id = sets_.add_group(sets_.take_group_id(ranks.size()), ranks)->id;
  for (std::size_t member = 0; member < ranks.size(); ++member) {
    out_.push_back({ranks[member], GroupAdded{entry.slots[member].request.id, id, ranks}});
  }
}

void Coordinator::exit_group(Rank rank, SetId id) {
  const SharedSet group = sets_.find(id);
  if (!is_group(id) || !group || !group->contains(rank)) {
    throw wire::malformed("a rank exits a group that it is not in");
  }
  const std::size_t exits = groups_.record_exit(id, rank);
  fail_for_absence();
  if (exits < group->size()) return;
  commit_agreed();
  sets_.remove_group(id);
  groups_.remove(id);
  plans_.erase(id);
  for (const Rank member : group->ranks) {
    if (peer(member).state == State::active)
      out_.push_back({member, GroupRemoved{id, group->ranks}});
  }
}

std::optional<Error> Coordinator::find_absence(const Descriptor& operation,
                                               const ProcessSet& set) const {
  const std::span exited = groups_.exited(set.id);
  if (departed_.empty() && exited.empty()) return std::nullopt;
  std::optional<Error> first;
  std::set<Rank> absent;
  const auto note = [&](std::span<const Rank> ranks, auto to_error) {
    for (const Rank rank : ranks) {
      if (!set.contains(rank)) continue;
      if (!first) first = to_error(topology_, rank);
      absent.insert(rank);
    }
  };
  note(departed_, errors::left);
  note(exited, errors::left_group);
  const bool has_sender = operation.is_from_any_rank() && !absent.contains(operation.receiver()) &&
                          absent.size() + 1 < set.size();
  return has_sender ? std::nullopt : first;
}

void Coordinator::fail_for_absence() {
  requests_.close([this](const Entry& open) { return find_absence(*open.descriptor(), *open.set); },
                  out_);
}

void Coordinator::commit_agreed() {
  for (const Fused& entries : fuse(agreed_, settings_.fusion_threshold)) {
    send_batches(entries, next_batch_, out_);
    const Descriptor& first = *entries.front()->descriptor();
    was_votable_ = may_be_voted_on(first) && entries.front()->slots_joined == 0;
    if (first.is_plan && first.device == Device::cuda) {
      plans_.try_emplace(first.set, entries.front()->set, topology_, settings_)
          .first->second.add(static_cast<PlanId>(next_batch_), first);
    }
    ++next_batch_;
  }
  agreed_.clear();
}

void Coordinator::abort(const Error& error) {
  if (std::exchange(aborted_, true)) return;
  terms_.on_abort();
  was_votable_ = false;
  agreed_.clear();
  requests_.clear();
  plans_.clear();
  for (Peer& each : peers_) each.stale = true;
  broadcast(Abort{error});
}

void Coordinator::leave(Rank rank) {
  if (peer(rank).state != State::active) return;
  commit_agreed();
  shut_down_rank(rank, errors::shut_down());
  departed_.push_back(rank);
  fail_for_absence();
  if (rank == kCoordinatorRank && !outlives_own_rank_) end_job();
}

void Coordinator::shut_down_rank(Rank rank, const Error& error) {
  if (peer(rank).state != State::active) return;
  peer(rank).state = State::shutting_down;
  out_.push_back({rank, ShutdownNotice{error}});
}

void Coordinator::end_job() {
  if (departed_.empty() || halted_) return;
  commit_agreed();
  // If another rank left first, name that one: it is most likely why rank 0 is leaving.
  const Error cause = errors::left(topology_, departed_.front());
  for (Rank other = 0; other < topology_.size(); ++other) shut_down_rank(other, cause);
  requests_.clear();
}

void Coordinator::mark_gone(Rank rank) {
  peer(rank).state = State::gone;
  for (auto& [set, monitor] : plans_) monitor.mark_gone(rank);
}

void Coordinator::halt(const Error& error) {
  halted_ = true;
  plans_.clear();
  agreed_.clear();
  requests_.clear();
  broadcast(Halt{error});
  for (Peer& each : peers_) each.state = State::gone;
}

void Coordinator::broadcast(const std::optional<CoordinatorMessage>& message) {
  for (Rank rank = 0; message && rank < topology_.size(); ++rank) {
    if (peer(rank).state != State::gone) out_.push_back({rank, *message});
  }
}

void Coordinator::check_heartbeats(Duration now) {
  const Timeout limit = settings_.peer_timeout;
  for (Rank rank = 0; limit && rank < topology_.size(); ++rank) {
    if (peer(rank).state != State::gone && now - peer(rank).last_heard > *limit) {
      return halt(errors::froze(topology_, rank, *limit));
    }
  }
}

void Coordinator::check_deadlock(Duration now) {
  const Timeout limit = settings_.deadlock_timeout;
  if (!limit) return;
  // Leave out silent ranks. If one is frozen, the peer timeout reports that, which says more.
  const auto is_overdue = [&](Rank rank) {
    return peer(rank).last_heard - peer(rank).last_active >= *limit &&
           now - peer(rank).last_heard < *limit;
  };
  const std::vector<Entry*> entries = requests_.open_entries();
  const std::optional<Deadlock> suspected = find_deadlock(entries, is_overdue, topology_);
  if (!suspected) return;

  // Another thread of one of these ranks may yet make the missing call.
  const Duration since = now - *limit;
  states_.refresh(suspected->error.ranks(), since, now);
  const auto is_stuck = [&](Rank rank) {
    return is_overdue(rank) && states_.is_idle(rank, since, now);
  };
  if (auto deadlock = find_deadlock(entries, is_stuck, topology_)) {
    requests_.break_deadlock(std::move(deadlock->operations),
                             states_.explain(deadlock->error, since, now), out_);
  }
}

std::optional<std::string> Coordinator::check_plans(Duration now) {
  for (auto& [set, monitor] : plans_) {
    if (const auto error = monitor.check(now, groups_.deadline(set, settings_.nccl_timeout))) {
      // If several ranks have left, the first is most likely why the others did.
      const bool has_left = error->code() == ErrorCode::peer && !departed_.empty();
      abort(has_left ? errors::left(topology_, departed_.front()) : *error);
      break;
    }
    if (auto warning = monitor.take_warning(now)) return warning;
  }
  return std::nullopt;
}

std::optional<std::string> Coordinator::check_stalls(Duration now) {
  const Timeout warning = settings_.stall_warning;
  std::vector<const Entry*> stalls;
  std::set<Rank> late;
  for (Entry* entry : requests_.open_entries()) {
    const Duration age = now - entry->since;
    const Timeout deadline = groups_.deadline(entry->set->id, settings_.stall_deadline);
    const auto is_near = [&](Timeout limit) {
      return limit && age >= StateCache::time_to_ask(*limit);
    };
    if (is_near(deadline) || (is_near(warning) && !entry->warned)) {
      states_.refresh(entry->missing(), entry->since, now);
    }
    if (deadline && age >= *deadline) {
      const Error error = errors::stalled(topology_, *entry, *deadline);
      entry->fail(states_.explain(error, entry->since, now), out_);
    } else if (warning && age >= *warning && !std::exchange(entry->warned, true)) {
      stalls.push_back(entry);
      std::ranges::copy(entry->missing(), std::inserter(late, late.end()));
    }
  }
  if (!warning || stalls.empty()) return std::nullopt;
  return concat(
      "stalled for ", *warning, ": ", errors::missing_calls(topology_, stalls),
      states_.describe(std::vector(late.begin(), late.end()), stalls.front()->since, now));
}

}  // namespace roundel
