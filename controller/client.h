#pragma once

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
  ControllerClient(Topology topology, SetRegistry sets, Timeout peer_timeout);

  /// Throws, without keeping the request, if the job is aborted or over.
  void submit(Request request);
  /// Throws the error with which `submit` would refuse a collective.
  void check_accepts_requests() const;
  void report(GpuProgress progress);
  /// Reports that a thread has been waiting for this operation for a while.
  void blocked(OperationId id);
  void cancel(OperationId id, std::string reason);
  /// Returns false, and does nothing, if the job is aborted already.
  bool abort(const Error& error);
  /// Fails an operation on this rank alone. That is safe once this rank has aborted the job.
  void fail(OperationId id, const Error& error);
  void leave();
  /// Ends the job on every rank.
  void halt(const Error& error);
  void drained(Drain drain);

  /// Sets the unsent requests aside for a vote, and returns them. Returns none unless they are the
  /// only pending requests and all may be voted on. Later messages are held until `finish_vote`.
  std::vector<Request> propose();
  /// Commits the batches of a successful vote. With no batches, sends the requests to the
  /// coordinator.
  void finish_vote(std::vector<Batch> batches, Duration waited = {});

  /// Throws if the message is one that no correct coordinator would send.
  void receive(CoordinatorMessage message, Duration now);
  /// Halts the job, because a connection that this rank depends on has closed.
  void lost(Rank peer, std::string_view reason);
  void tick(Duration now);

  std::vector<RankMessage> take_messages() { return std::exchange(messages_, {}); }
  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }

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
  struct Proposal {
    /// The proposed requests, followed by the messages queued since.
    std::vector<RankMessage> messages;
    std::size_t requests = 0;
    /// Deferred until the vote ends, because the other ranks may already be running the proposal.
    std::optional<ShutdownNotice> notice;
  };

  void send(RankMessage message);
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
  std::optional<Proposal> proposal_;
  std::vector<RankMessage> messages_;
  std::vector<Action> actions_;
};

}  // namespace roundel
