#include "controller/client.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>

#include "base/overloaded.h"
#include "base/wire.h"
#include "controller/error_messages.h"
#include "controller/vote_state.h"

namespace roundel {
namespace {

Error no_relay() {
  return wire::malformed("this rank has no relay");
}

}  // namespace

ControllerClient::ControllerClient(Topology topology, SetRegistry sets, Timeout peer_timeout)
    : topology_(std::move(topology)), sets_(std::move(sets)), peer_timeout_(peer_timeout) {}

void ControllerClient::submit(Request request) {
  // A rank that has left since the abort has most likely left because of it.
  if (abort_ && !halted_ && request.descriptor->kind != Kind::reset) throw Error(*abort_);
  if (closure_) throw Error(*closure_);
  const Kind kind = request.descriptor->kind;
  if (kind == Kind::add_set || kind == Kind::remove_set) set_changes_.push_back(request.id);
  unanswered_.insert(request.id);
  send(std::move(request));
}

void ControllerClient::blocked(OperationId id) {
  if (is_unanswered(id)) send(Blocked{id});
}

void ControllerClient::withdraw(OperationId id, std::string reason) {
  if (is_unanswered(id)) send(Cancel{id, std::move(reason)});
}

bool ControllerClient::abort(const Error& error) {
  if (abort_) return false;
  if (finished_) return true;
  send(Abort{error});
  // A change of sets may be on its way, and must then succeed here as it does everywhere else.
  std::erase_if(set_changes_, [&](OperationId id) { return unanswered_.erase(id) == 0; });
  enter_abort(error);
  unanswered_.insert(set_changes_.begin(), set_changes_.end());
  return true;
}

void ControllerClient::fail(OperationId id, const Error& error) {
  std::erase(set_changes_, id);
  if (unanswered_.erase(id) != 0) actions_.emplace_back(Fail{{id}, error});
}

void ControllerClient::leave() {
  if (closure_) return;
  closure_ = errors::shut_down();
  send(ShutdownRequest{});
}

void ControllerClient::halt(const Error& error) {
  if (finished_) return;
  reports_.emplace_back(Halt{error});
  enter_halt(error);
}

void ControllerClient::drained(Drain drain) {
  if (finished_) return;
  if (drain == Drain::after_dismissal) {
    reports_.emplace_back(ShutdownAck{});
    finished_ = true;
  } else if (held_) {
    reports_.emplace_back(AbortAck{});
    std::ranges::move(*held_, std::back_inserter(reports_));
    held_.reset();
  }
}

std::vector<Request> ControllerClient::propose() {
  const auto is_votable = [](const RankMessage& report) {
    const auto* const request = std::get_if<Request>(&report);
    return request != nullptr && may_be_voted_on(*request->descriptor);
  };
  if (!is_in_good_standing() || proposal_ || reports_.empty() ||
      reports_.size() != unanswered_.size() || !std::ranges::all_of(reports_, is_votable)) {
    return {};
  }
  std::vector<Request> requests;
  requests.reserve(reports_.size());
  for (const RankMessage& report : reports_) requests.push_back(std::get<Request>(report));
  proposal_ = {.reports = take_reports(), .requests = requests.size()};
  return requests;
}

void ControllerClient::conclude(std::vector<Batch> batches, Duration waited) {
  // An abort or a halt has not waited for the outcome.
  if (!proposal_) return;
  auto [reports, requests, dismissal] = std::move(*proposal_);
  proposal_.reset();
  for (RankMessage& report : std::span(reports).first(requests))
    std::get<Request>(report).age += waited;
  std::ranges::move(std::span(reports).subspan(batches.empty() ? 0 : requests),
                    std::back_inserter(reports_));
  for (Batch& batch : batches) commit(std::move(batch));
  if (dismissal) dismiss(*dismissal);
}

void ControllerClient::receive(CoordinatorMessage decision, Duration now) {
  if (finished_) return;
  last_heard_ = now;
  std::visit(
      Overloaded{[&](Batch& batch) { commit(std::move(batch)); },
                 [&](const Rejection& rejection) { fail(rejection.id, rejection.error); },
                 [&](const SetChange& change) { change_sets(change); },
                 [&](const Abort& message) {
                   enter_abort(message.error);
                   for (const OperationId id : std::exchange(set_changes_, {}))
                     fail(id, message.error);
                 },
                 [&](const ResetResponse& response) {
                   // An abort that has overtaken this reset stands.
                   const bool undoes = abort_ && is_unanswered(response.id);
                   if (undoes) abort_.reset();
                   finish(response.id, undoes ? 1 : 0);
                 },
                 [&](const JoinResponse& response) { finish(response.id, response.last); },
                 [&](const ShutdownNotice& dismissal) { dismiss(dismissal); },
                 [&](const Halt& message) { enter_halt(message.error); },
                 [&](CoordinatorHeartbeat& heartbeat) { silent_ = std::move(heartbeat.silent); },
                 [](RelayAck) { throw no_relay(); }, [](Bypass) { throw no_relay(); }},
      decision);
}

void ControllerClient::lost(Rank peer, std::string_view reason) {
  halt(errors::died(topology_, peer, reason));
}

void ControllerClient::tick(Duration now) {
  if (finished_) return;
  reports_.emplace_back(Heartbeat{});
  if (now - last_heard_ > kSilence) silent_ = {kCoordinatorRank};
  if (peer_timeout_ && now - last_heard_ > *peer_timeout_) {
    halt(errors::froze(topology_, kCoordinatorRank, *peer_timeout_));
  }
}

void ControllerClient::send(RankMessage report) {
  if (proposal_) return proposal_->reports.push_back(std::move(report));
  (held_ ? *held_ : reports_).push_back(std::move(report));
}

void ControllerClient::dismiss(const ShutdownNotice& dismissal) {
  if (!closure_) closure_ = dismissal.error;
  if (proposal_) {
    proposal_->dismissal = dismissal;
    return;
  }
  fail_unanswered(dismissal.error);
  actions_.emplace_back(Drain::after_dismissal);
}

void ControllerClient::commit(Batch batch) {
  // The commit crossed this rank's abort, which has failed its operations and will stop the others.
  if (abort_) return;
  const auto is_known = [&](OperationId id) { return is_unanswered(id); };
  if (batch.ids.empty() || !std::ranges::all_of(batch.ids, is_known)) {
    throw wire::malformed("a commit names an unknown operation");
  }
  for (const OperationId id : batch.ids) unanswered_.erase(id);
  actions_.emplace_back(std::move(batch));
}

void ControllerClient::change_sets(const SetChange& change) {
  const SharedSet set =
      change.kind == Kind::add_set ? sets_.add(change.ranks) : sets_.remove(change.ranks);
  std::erase(set_changes_, change.id);
  finish(change.id, set->public_id);
}

void ControllerClient::finish(OperationId id, std::int32_t value) {
  if (unanswered_.erase(id) != 0) actions_.emplace_back(Finish{id, value});
}

void ControllerClient::fail_unanswered(const Error& error) {
  if (unanswered_.empty()) return;
  std::vector<OperationId> ids(unanswered_.begin(), unanswered_.end());
  std::ranges::sort(ids);
  unanswered_.clear();
  actions_.emplace_back(Fail{std::move(ids), error});
}

void ControllerClient::enter_abort(const Error& error) {
  if (abort_) return;
  conclude({});
  abort_ = error;
  held_.emplace();
  actions_.emplace_back(Interrupt{error});
  fail_unanswered(error);
  actions_.emplace_back(Drain::after_abort);
}

void ControllerClient::enter_halt(const Error& error) {
  closure_ = error;
  proposal_.reset();
  finished_ = halted_ = true;
  actions_.emplace_back(Interrupt{error});
  fail_unanswered(error);
}

}  // namespace roundel
