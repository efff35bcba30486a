#include "controller/client.h"

#include <algorithm>
#include <iterator>
#include <span>

#include "base/limits.h"
#include "base/overloaded.h"
#include "base/wire.h"
#include "controller/error_messages.h"
#include "controller/vote_terms.h"

namespace roundel {
namespace {

Error no_relay() {
  return wire::malformed("this rank has no relay");
}

/// Whether other ranks could wait in a vote for a rank that has sent this to the coordinator.
bool ends_term(const RankMessage& message) {
  const auto* const request = std::get_if<Request>(&message);
  if (request == nullptr) return std::holds_alternative<ShutdownRequest>(message);
  return may_be_voted_on(*request->descriptor) || request->descriptor->kind == Kind::join;
}

}  // namespace

ControllerClient::ControllerClient(Topology topology, SetRegistry sets, Timeout peer_timeout,
                                   bool uses_votes)
    : topology_(std::move(topology)), sets_(std::move(sets)), peer_timeout_(peer_timeout) {
  if (uses_votes) next_vote_ = {.term = kFirstTerm};
}

void ControllerClient::submit(Request request, bool may_vote) {
  const Kind kind = request.descriptor->kind;
  if (kind != Kind::reset) check_accepts_requests();
  if (close_reason_) throw Error(*close_reason_);
  if (kind == Kind::add_set || kind == Kind::remove_set) set_changes_.push_back(request.id);
  const bool is_candidate = may_vote && next_vote_ && may_be_voted_on(*request.descriptor) &&
                            pending_.size() == candidates_.size();
  pending_.insert(request.id);
  is_candidate ? candidates_.push_back({std::move(request)}) : send(std::move(request));
}

void ControllerClient::check_accepts_requests() const {
  // Prefer the abort's error: a rank that has left since then most likely left because of it.
  if (abort_ && !halted_) throw Error(*abort_);
  if (close_reason_) throw Error(*close_reason_);
}

void ControllerClient::report(GpuProgress progress) {
  if (!finished_) queue(std::move(progress));
}

void ControllerClient::blocked(OperationId id) {
  // The completion of an operation on the GPU may be queued behind a vote.
  if (!is_pending(id)) return recall_vote();
  // A candidate may only be queued behind a long transfer. A vote that is slow recalls itself.
  const auto id_of = [](const Candidate& each) { return each.request.id; };
  const auto candidate = std::ranges::find(candidates_, id, id_of);
  if (candidate == candidates_.end()) return send(Blocked{id});
  candidate->is_blocked = true;
}

void ControllerClient::near_timeout(OperationId id) {
  if (is_pending(id)) send(NearTimeout{id});
}

void ControllerClient::cancel(OperationId id, std::string reason) {
  if (is_pending(id)) send(Cancel{id, std::move(reason)});
}

bool ControllerClient::abort(const Error& error) {
  if (abort_) return false;
  if (finished_) return true;
  send(Abort{error});
  // Keep changes of sets pending. One may be committed already, and must then succeed here too.
  std::erase_if(set_changes_, [&](OperationId id) { return pending_.erase(id) == 0; });
  enter_abort(error);
  pending_.insert(set_changes_.begin(), set_changes_.end());
  return true;
}

void ControllerClient::fail(OperationId id, const Error& error) {
  std::erase(set_changes_, id);
  if (pending_.erase(id) != 0) actions_.emplace_back(Fail{{id}, error});
}

void ControllerClient::exit_group(SetId group) {
  sets_.remove_group(group);
  if (!close_reason_) send(GroupExit{group});
}

void ControllerClient::extend_deadline(GroupDeadline deadline) {
  if (!close_reason_) queue(deadline);
}

void ControllerClient::leave() {
  if (close_reason_) return;
  close_reason_ = errors::shut_down();
  send(ShutdownRequest{});
}

void ControllerClient::halt(const Error& error) {
  if (finished_) return;
  messages_.emplace_back(Halt{error});
  enter_halt(error);
}

void ControllerClient::drained(Drain drain) {
  if (finished_) return;
  if (drain == Drain::after_shutdown) {
    messages_.emplace_back(ShutdownAck{});
    finished_ = true;
  } else if (held_) {
    messages_.emplace_back(AbortAck{});
    std::ranges::move(*held_, std::back_inserter(messages_));
    held_.reset();
  }
}

void ControllerClient::link_lost(Rank peer, std::string symptom) {
  if (!finished_) messages_.emplace_back(LinkLost{peer, std::move(symptom)});
}

std::optional<VoteId> ControllerClient::begin_vote(Vote action, std::vector<Request>& ballot) {
  if (!next_vote_ || next_vote_->term != action.term) return std::nullopt;
  term_of_action_.reset();
  const std::size_t count = std::min(candidates_.size(), limits::kBallotRequests);
  for (std::size_t i = 0; i < count; ++i) ballot.push_back(candidates_[i].request);
  vote_ = {.id = *next_vote_, .requests = count};
  return next_vote_;
}

std::optional<VoteId> ControllerClient::begin_vote_on_call() {
  if (!next_vote_ || !pending_.empty()) return std::nullopt;
  vote_ = {.id = *next_vote_};
  return next_vote_;
}

void ControllerClient::recall_vote() {
  if (!vote_ || vote_->advice != VoteAdvice::wait) return;
  vote_->advice = VoteAdvice::end_if_possible;
  if (!std::exchange(is_last_vote_, true)) messages_.emplace_back(VoteRecall{vote_->id.term});
}

void ControllerClient::finish_vote(std::size_t agreed, std::vector<Batch> batches,
                                   Duration waited) {
  // An abort or a halt may have ended the vote already.
  if (!vote_) return;
  OpenVote vote = std::move(*vote_);
  vote_.reset();
  if (agreed == 0) {
    for (std::size_t i = 0; i < vote.requests; ++i) candidates_[i].request.age += waited;
  } else {
    next_vote_ = {vote.id.term, vote.id.index + 1};
    candidates_.erase(
        candidates_.begin(),
        candidates_.begin() + static_cast<std::ptrdiff_t>(std::min(agreed, vote.requests)));
    for (Batch& batch : batches) commit(std::move(batch));
  }
  if (std::exchange(is_last_vote_, false) || agreed == 0) exit_term();
  for (RankMessage& message : vote.held) send(std::move(message));
  if (vote.notice) begin_shutdown(*vote.notice);
}

std::vector<Action> ControllerClient::take_actions() {
  if (!candidates_.empty() && !vote_ && next_vote_ && term_of_action_ != next_vote_->term) {
    actions_.emplace_back(Vote{term_of_action_.emplace(next_vote_->term)});
  }
  return std::exchange(actions_, {});
}

void ControllerClient::receive(CoordinatorMessage message, Duration now) {
  if (finished_) return;
  last_heard_ = now;
  std::visit(
      Overloaded{[&](Batch& batch) { commit(std::move(batch)); },
                 [&](const Rejection& rejection) {
                   exit_term();
                   fail(rejection.id, rejection.error);
                 },
                 [&](TermBegin begin) { begin_term(begin.term); },
                 [&](const TermEnd& end) { end_term(end); }, [&](VoteRecall) { exit_term(); },
                 [&](const SetChange& change) { change_sets(change); },
                 [&](GroupAdded& added) {
                   finish(added.id,
                          sets_.add_group(added.group, std::move(added.ranks))->public_id);
                 },
                 [&](GroupRemoved& removed) {
                   actions_.emplace_back(CloseGroup{removed.group, std::move(removed.ranks)});
                 },
                 [&](const Abort& event) {
                   enter_abort(event.error);
                   for (const OperationId id : std::exchange(set_changes_, {}))
                     fail(id, event.error);
                 },
                 [&](const ResetResponse& response) {
                   // If a newer abort has already failed this reset, that abort stays in
                   // force.
                   const bool undoes = abort_ && is_pending(response.id);
                   if (undoes) abort_.reset();
                   finish(response.id, undoes ? 1 : 0);
                 },
                 [&](const JoinResponse& response) { finish(response.id, response.last); },
                 [&](const ShutdownNotice& notice) { begin_shutdown(notice); },
                 [&](const Halt& event) { enter_halt(event.error); },
                 [&](CoordinatorHeartbeat& heartbeat) {
                   silent_ = std::move(heartbeat.silent);
                   stuck_ = std::move(heartbeat.stuck);
                 },
                 [](RelayAck) { throw no_relay(); }, [](Bypass) { throw no_relay(); }},
      message);
}

void ControllerClient::lost(Rank peer, std::string_view reason) {
  halt(errors::died(topology_, peer, reason));
}

void ControllerClient::tick(Duration now) {
  if (finished_) return;
  messages_.emplace_back(Heartbeat{});
  // A rank is late. Only the coordinator can warn of a stall, or find a deadlock.
  if (vote_ && std::exchange(vote_->has_seen_tick, true)) recall_vote();
  if (now - last_heard_ > kSilence) silent_ = {kCoordinatorRank};
  if (peer_timeout_ && now - last_heard_ > *peer_timeout_) {
    halt(errors::froze(topology_, kCoordinatorRank, *peer_timeout_));
  }
}

void ControllerClient::send(RankMessage message) {
  if (vote_) {
    vote_->held.push_back(std::move(message));
    return recall_vote();
  }
  if (!candidates_.empty() || ends_term(message)) exit_term();
  queue(std::move(message));
}

void ControllerClient::queue(RankMessage message) {
  (held_ ? *held_ : messages_).push_back(std::move(message));
}

void ControllerClient::exit_term() {
  if (vote_) {
    is_last_vote_ = true;
    return;
  }
  if (next_vote_) queue(VoteExit{*next_vote_});
  next_vote_.reset();
  for (auto& [request, is_blocked] : std::exchange(candidates_, {})) {
    const OperationId id = request.id;
    queue(std::move(request));
    if (is_blocked) queue(Blocked{id});
  }
}

void ControllerClient::begin_term(std::uint32_t term) {
  // An abort that this rank has sent will end the term.
  if (abort_) return;
  next_vote_ = {.term = term};
  if (!pending_.empty() || close_reason_) exit_term();
}

void ControllerClient::end_term(const TermEnd& end) {
  if (vote_ && vote_->id.index >= end.next.index) vote_->advice = VoteAdvice::give_up;
  // The coordinator needs no further exit.
  if (!vote_) next_vote_.reset();
  exit_term();
}

void ControllerClient::begin_shutdown(const ShutdownNotice& notice) {
  if (!close_reason_) close_reason_ = notice.error;
  if (vote_) {
    vote_->notice = notice;
    return;
  }
  exit_term();
  fail_pending(notice.error);
  actions_.emplace_back(Drain::after_shutdown);
}

void ControllerClient::commit(Batch batch) {
  // This rank's abort has already failed these operations, and will interrupt the other ranks.
  if (abort_) return;
  const auto is_known = [&](OperationId id) { return is_pending(id); };
  if (batch.ids.empty() || !std::ranges::all_of(batch.ids, is_known)) {
    throw wire::malformed("a commit names an unknown operation");
  }
  for (const OperationId id : batch.ids) pending_.erase(id);
  actions_.emplace_back(std::move(batch));
}

void ControllerClient::change_sets(const SetChange& change) {
  const SharedSet set =
      change.kind == Kind::add_set ? sets_.add(change.ranks) : sets_.remove(change.ranks);
  std::erase(set_changes_, change.id);
  finish(change.id, set->public_id);
}

void ControllerClient::finish(OperationId id, std::int32_t value) {
  if (pending_.erase(id) != 0) actions_.emplace_back(Finish{id, value});
}

void ControllerClient::fail_pending(const Error& error) {
  if (pending_.empty()) return;
  std::vector<OperationId> ids(pending_.begin(), pending_.end());
  std::ranges::sort(ids);
  pending_.clear();
  actions_.emplace_back(Fail{std::move(ids), error});
}

void ControllerClient::enter_abort(const Error& error) {
  if (abort_) return;
  if (vote_) {
    // Another rank may still finish the vote, so this rank must not claim to have exited before it.
    for (RankMessage& message : vote_->held) {
      if (!std::holds_alternative<Request>(message)) queue(std::move(message));
    }
  }
  const std::optional<ShutdownNotice> notice = vote_ ? vote_->notice : std::nullopt;
  forget_term();
  abort_ = error;
  ++abort_count_;
  held_.emplace();
  actions_.emplace_back(Interrupt{error});
  fail_pending(error);
  actions_.emplace_back(Drain::after_abort);
  if (notice) begin_shutdown(*notice);
}

void ControllerClient::forget_term() {
  next_vote_.reset();
  vote_.reset();
  is_last_vote_ = false;
  candidates_.clear();
}

void ControllerClient::enter_halt(const Error& error) {
  close_reason_ = error;
  forget_term();
  finished_ = halted_ = true;
  actions_.emplace_back(Interrupt{error});
  fail_pending(error);
}

}  // namespace roundel
