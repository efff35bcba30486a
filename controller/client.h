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

/// One rank's side of the negotiation. Events go in; reports for the coordinator and actions for
/// the engine come out.
///
/// A pure state machine: it has no sockets, threads or clock. Not thread-safe.
class ControllerClient {
 public:
  ControllerClient(Topology topology, SetRegistry sets, Timeout peer_timeout);

  /// Throws, and keeps nothing, if the job is aborted or over.
  void submit(Request request);
  /// A thread has been waiting for `id` for a while.
  void blocked(OperationId id);
  void cancel(OperationId id, std::string reason);
  /// Returns false, and does nothing, if the job is aborted already.
  bool abort(const Error& error);
  /// Stops waiting for an answer. Once this rank has aborted, that concerns nobody else.
  void fail(OperationId id, const Error& error);
  void leave();
  /// Ends the job on every rank.
  void halt(const Error& error);
  void drained(Drain drain);

  /// Sets the unsent requests aside for a vote, and returns them. There are none unless they are
  /// all that is unanswered, and all may be voted on. Later reports wait behind them until
  /// `finish_vote`.
  std::vector<Request> propose();
  /// Commits these batches of the proposal, or without any, sends it to the coordinator.
  void finish_vote(std::vector<Batch> batches, Duration waited = {});

  /// Throws if the decision is one that no coordinator would send.
  void receive(CoordinatorMessage message, Duration now);
  /// A link that this rank cannot do without has ended.
  void lost(Rank peer, std::string_view reason);
  void tick(Duration now);

  std::vector<RankMessage> take_messages() { return std::exchange(messages_, {}); }
  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }

  [[nodiscard]] const SetRegistry& sets() const { return sets_; }
  /// Why the job takes no more operations from this rank, if it does not.
  [[nodiscard]] const std::optional<Error>& close_reason() const { return close_reason_; }
  /// Whether it would take any request.
  [[nodiscard]] bool accepts_requests() const { return !abort_ && !close_reason_; }
  /// Whether this rank has nothing more to send or to hear.
  [[nodiscard]] bool finished() const { return finished_; }
  /// Whether that is because of a fault.
  [[nodiscard]] bool halted() const { return halted_; }
  /// Whether the coordinator has yet to commit or reject this operation.
  [[nodiscard]] bool is_pending(OperationId id) const { return pending_.contains(id); }
  /// The ranks that do not seem to be running just now.
  [[nodiscard]] const std::vector<Rank>& silent() const { return silent_; }

 private:
  struct Proposal {
    /// Its requests, and then what has been reported since.
    std::vector<RankMessage> messages;
    std::size_t requests = 0;
    /// The other ranks may be running the proposal, so this must not fail it.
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
  std::optional<Error> abort_;
  std::optional<Error> close_reason_;
  bool finished_ = false;
  bool halted_ = false;

  /// Between an abort and its drain, reports wait here, because they must follow the `AbortAck`.
  std::optional<std::vector<RankMessage>> held_;
  std::optional<Proposal> proposal_;
  std::vector<RankMessage> messages_;
  std::vector<Action> actions_;
};

}  // namespace roundel
