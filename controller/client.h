#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/time.h"
#include "controller/actions.h"
#include "controller/messages.h"
#include "process_sets/registry.h"
#include "process_sets/topology.h"

namespace roundel {

/// One rank's side of the negotiation. It takes events, and produces messages for the coordinator
/// and actions for the engine.
///
/// A state machine without sockets, threads or a clock. Not thread-safe.
class ControllerClient {
 public:
  /// `uses_votes` must be the same on all ranks. A rank may still refuse any vote.
  ControllerClient(Topology topology, SetRegistry sets, Timeout peer_timeout,
                   bool uses_votes = false);

  /// Keeps the request for a vote if `may_vote` and the rules in vote_terms.h allow it, and
  /// otherwise sends it. Throws, without keeping the request, if the job is aborted or over.
  void submit(Request request, bool may_vote = true);
  /// Throws the error with which `submit` would refuse a collective.
  void check_accepts_requests() const;
  void report(GpuProgress progress);
  /// Reports that a thread has been waiting for this operation for a while.
  void blocked(OperationId id);
  void near_timeout(OperationId id);
  void cancel(OperationId id, std::string reason);
  /// Returns false, and does nothing, if the job is aborted already.
  bool abort(const Error& error);
  /// Fails an operation on this rank alone. That is safe once this rank has aborted the job.
  void fail(OperationId id, const Error& error);
  /// Forgets a group. Its operations that need this rank and are not agreed yet will fail.
  void exit_group(SetId group);
  void extend_deadline(GroupDeadline deadline);
  void leave();
  /// Ends the job on every rank.
  void halt(const Error& error);
  void drained(Drain drain);

  /// Reports that the network transport cannot reach `peer`.
  void link_lost(Rank peer, std::string symptom);

  /// Begins the vote that a `Vote` action has asked for, and appends its requests to `ballot`.
  /// Returns nothing if they have gone to the coordinator meanwhile.
  std::optional<VoteId> begin_vote(Vote action, std::vector<Request>& ballot);
  /// Begins a vote on one blocking call that is not submitted, unless another request is pending.
  /// The engine must have performed all actions.
  std::optional<VoteId> begin_vote_on_call();
  /// Asks for the current vote to end, because it is taking too long.
  void recall_vote();
  /// `agreed` counts the requests that all ranks have agreed on, and `batches` has those that were
  /// submitted. With none, all requests go to the coordinator, and `waited` is added to their age.
  void finish_vote(std::size_t agreed, std::vector<Batch> batches, Duration waited);
  [[nodiscard]] bool is_voting() const { return vote_.has_value(); }
  [[nodiscard]] VoteAdvice vote_advice() const { return vote_ ? vote_->advice : VoteAdvice::wait; }

  /// Throws if the message is one that no correct coordinator would send.
  void receive(CoordinatorMessage message, Duration now);
  /// Halts the job, because a connection that this rank depends on has closed.
  void lost(Rank peer, std::string_view reason);
  void tick(Duration now);

  std::vector<RankMessage> take_messages() { return std::exchange(messages_, {}); }
  std::vector<Action> take_actions();
  [[nodiscard]] bool has_messages() const { return !messages_.empty(); }
  /// Whether there is no message or action to take.
  [[nodiscard]] bool is_quiet() const {
    return messages_.empty() && actions_.empty() && candidates_.empty();
  }

  [[nodiscard]] const SetRegistry& sets() const { return sets_; }
  /// Set once the job accepts no more operations from this rank.
  [[nodiscard]] const std::optional<Error>& close_reason() const { return close_reason_; }
  /// Whether the job is neither aborted nor over.
  [[nodiscard]] bool accepts_requests() const { return !abort_ && !close_reason_; }
  /// Whether this rank has nothing more to send or receive.
  [[nodiscard]] bool finished() const { return finished_; }
  /// Whether the job ended in a fault.
  [[nodiscard]] bool halted() const { return halted_; }
  /// Whether the coordinator has yet to commit or reject this operation.
  [[nodiscard]] bool is_pending(OperationId id) const { return pending_.contains(id); }
  /// The ranks whose heartbeats are overdue.
  [[nodiscard]] const std::vector<Rank>& silent() const { return silent_; }
  /// The ranks whose GPUs have long kept an agreed operation from starting.
  [[nodiscard]] const std::vector<Rank>& stuck() const { return stuck_; }
  /// The number of aborts so far. Each one ends all plans.
  [[nodiscard]] std::uint64_t abort_count() const { return abort_count_; }

 private:
  /// A request that waits for a vote.
  struct Candidate {
    Request request;
    /// Whether the coordinator must get a `Blocked` with it, if it goes there after all.
    bool is_blocked = false;
  };

  struct OpenVote {
    VoteId id;
    VoteAdvice advice = VoteAdvice::wait;
    bool has_seen_tick = false;
    /// How many candidates are on the ballot.
    std::size_t requests = 0;
    /// The messages that rule 1 holds back.
    std::vector<RankMessage> held;
    /// Deferred until the vote ends, because other ranks may already be running its operations.
    std::optional<ShutdownNotice> notice;
  };

  /// Sends a message that must keep its order with the requests.
  void send(RankMessage message);
  void queue(RankMessage message);
  /// Applies rule 2, as soon as this rank is not in a vote.
  void exit_term();
  void begin_term(std::uint32_t term);
  void end_term(const TermEnd& end);
  /// For an abort or a halt, which end the term on all ranks and fail the candidates.
  void forget_term();
  void begin_shutdown(const ShutdownNotice& notice);
  void commit(Batch batch);
  void change_sets(const SetChange& change);
  void finish(OperationId id, std::int32_t value);
  void fail_pending(const Error& error);
  void enter_abort(const Error& error);
  void enter_halt(const Error& error);

  Topology topology_;
  SetRegistry sets_;
  Timeout peer_timeout_;
  Duration last_heard_{};

  std::unordered_set<OperationId> pending_;
  std::vector<OperationId> set_changes_;
  std::vector<Rank> silent_;
  std::vector<Rank> stuck_;
  std::optional<Error> abort_;
  std::uint64_t abort_count_ = 0;
  std::optional<Error> close_reason_;
  bool finished_ = false;
  bool halted_ = false;

  /// Holds messages from an abort until its drain, because they must follow the `AbortAck`.
  std::optional<std::vector<RankMessage>> held_;
  /// This rank's next vote, or the one that it is in. Empty outside a term.
  std::optional<VoteId> next_vote_;
  std::optional<OpenVote> vote_;
  /// Whether the term ends for this rank with the current vote.
  bool is_last_vote_ = false;
  std::deque<Candidate> candidates_;
  /// The term for which the engine has yet to perform a `Vote`.
  std::optional<std::uint32_t> term_of_action_;
  std::vector<RankMessage> messages_;
  std::vector<Action> actions_;
};

}  // namespace roundel
