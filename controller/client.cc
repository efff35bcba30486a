#include "controller/client.h"

#include <algorithm>
#include <iterator>
#include <span>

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
  const Kind kind = request.descriptor->kind;
  if (kind != Kind::reset) check_accepts_requests();
  if (close_reason_) throw Error(*close_reason_);
  if (kind == Kind::add_set || kind == Kind::remove_set) set_changes_.push_back(request.id);
  pending_.insert(request.id);
  send(std::move(request));
}

void ControllerClient::check_accepts_requests() const {
  // Prefer the abort's error: a rank that has left since then most likely left because of it.
  if (abort_ && !halted_) throw Error(*abort_);
  if (close_reason_) throw Error(*close_reason_);
}

void ControllerClient::report(GpuProgress progress) {
  if (!finished_) send(std::move(progress));
}

void ControllerClient::blocked(OperationId id) {
  if (is_pending(id)) send(Blocked{id});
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

std::vector<Request> ControllerClient::propose() {
  const auto is_votable = [](const RankMessage& message) {
    const auto* const request = std::get_if<Request>(&message);
    return request != nullptr && may_be_voted_on(*request->descriptor);
  };
  if (!accepts_requests() || proposal_ || messages_.empty() ||
      messages_.size() != pending_.size() || !std::ranges::all_of(messages_, is_votable)) {
    return {};
  }
  std::vector<Request> requests;
  requests.reserve(messages_.size());
  for (const RankMessage& message : messages_) requests.push_back(std::get<Request>(message));
  proposal_ = {.messages = take_messages(), .requests = requests.size()};
  return requests;
}

void ControllerClient::finish_vote(std::vector<Batch> batches, Duration waited) {
  // An abort or a halt may have ended the vote already.
  if (!proposal_) return;
  auto [messages, requests, notice] = std::move(*proposal_);
  proposal_.reset();
  for (RankMessage& message : std::span(messages).first(requests))
    std::get<Request>(message).age += waited;
  std::ranges::move(std::span(messages).subspan(batches.empty() ? 0 : requests),
                    std::back_inserter(messages_));
  for (Batch& batch : batches) commit(std::move(batch));
  if (notice) begin_shutdown(*notice);
}

void ControllerClient::receive(CoordinatorMessage message, Duration now) {
  if (finished_) return;
  last_heard_ = now;
  std::visit(Overloaded{[&](Batch& batch) { commit(std::move(batch)); },
                        [&](const Rejection& rejection) { fail(rejection.id, rejection.error); },
                        [&](const SetChange& change) { change_sets(change); },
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
  if (now - last_heard_ > kSilence) silent_ = {kCoordinatorRank};
  if (peer_timeout_ && now - last_heard_ > *peer_timeout_) {
    halt(errors::froze(topology_, kCoordinatorRank, *peer_timeout_));
  }
}

void ControllerClient::send(RankMessage message) {
  if (proposal_) return proposal_->messages.push_back(std::move(message));
  (held_ ? *held_ : messages_).push_back(std::move(message));
}

void ControllerClient::begin_shutdown(const ShutdownNotice& notice) {
  if (!close_reason_) close_reason_ = notice.error;
  if (proposal_) {
    proposal_->notice = notice;
    return;
  }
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
  finish_vote({});
  abort_ = error;
  ++abort_count_;
  held_.emplace();
  actions_.emplace_back(Interrupt{error});
  fail_pending(error);
  actions_.emplace_back(Drain::after_abort);
}

void ControllerClient::enter_halt(const Error& error) {
  close_reason_ = error;
  proposal_.reset();
  finished_ = halted_ = true;
  actions_.emplace_back(Interrupt{error});
  fail_pending(error);
}

}  // namespace roundel
