#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/settings.h"
#include "controller/group_states.h"
#include "controller/messages.h"
#include "controller/plan_monitor.h"
#include "controller/request_table.h"
#include "controller/state_cache.h"
#include "controller/vote_terms.h"
#include "process_sets/registry.h"
#include "process_sets/topology.h"

namespace roundel {

/// Decides for the whole job which operations run, in which order, and which fail.
///
/// The coordinator commits a batch only once every member has requested its operations, and numbers
/// the batches of all process sets in one sequence. Each rank runs its batches in that order. So
/// the oldest unfinished batch can always proceed, however the sets overlap.
///
/// A state machine without sockets, threads or a clock. Not thread-safe.
class Coordinator {
 public:
  /// Hooks for logging, profiling and inspection. Any may be empty.
  struct Observer {
    std::function<void(Rank from, const Request&)> on_request;
    /// Sees an operation once no member is missing, before the requests are compared.
    std::function<void(const Entry&, Duration now)> on_complete;
    /// Asks a rank for its state, which is then passed to `receive`.
    std::function<void(Rank)> ask_for_state;
  };

  Coordinator(Topology topology, SetRegistry sets, Settings settings, Observer observer = {});

  /// Throws if the message is one that no correct client would send.
  void receive(Rank from, RankMessage message, Duration now);
  void receive(Rank from, RankState state, Duration now);
  /// Reports that the connection to `rank` has closed.
  void lost(Rank rank, std::string_view reason);
  /// Reports that this process has just been stopped for `pause`, which `now` does not include.
  void resume(Duration pause, Duration now);
  /// Makes rank 0's shutdown like that of any other rank, rather than the end of the job.
  void outlive_own_rank() { outlives_own_rank_ = true; }
  /// Ends the job after all, if rank 0 has left and the coordinator has outlived it.
  void end_job();
  /// Sends heartbeats and checks the deadlines. Returns a warning if there are new stalls.
  std::optional<std::string> tick(Duration now);

  /// Fuses the operations agreed since the last call, and returns all messages to send, in order.
  std::vector<Envelope> take_messages();

  /// Whether every rank has acknowledged its shutdown, or the job has halted.
  [[nodiscard]] bool finished() const;
  /// Says which ranks have not called which operations. Empty if no call is missing.
  [[nodiscard]] std::string describe_missing_calls();

 private:
  enum class State : std::uint8_t { active, shutting_down, gone };

  struct Peer {
    State state = State::active;
    /// Set from an abort until the rank's `AbortAck`. Requests in that time predate the abort.
    bool stale = false;
    bool is_stuck = false;
    Duration last_heard{};
    /// When the rank last sent a request, began to wait, or was found to have an active thread.
    Duration last_active{};
    /// When the rank was last heard again after it had been stopped for long.
    std::optional<Duration> resumed_at;
    /// Another rank cannot reach this one. If this one proves to be running, their link is broken.
    std::optional<Error> link_error;
  };

  void forgive_pause(Peer& paused, Duration pause, Duration now) const;
  void hear_from(Peer& sender, Duration now);
  void suspect_link(Rank from, const LinkLost& link, Duration now);
  void accept(Rank from, Request request, Duration now);
  void cancel(Rank from, const Cancel& cancel, Duration now);
  void record(Rank from, const GpuProgress& progress, Duration now);
  void resolve(Entry entry);
  void change_sets(const Entry& entry);
  void add_group(const Entry& entry);
  void exit_group(Rank rank, SetId id);
  /// Returns an error if the operation can never complete, because ranks of `set` have left the job
  /// or the group.
  [[nodiscard]] std::optional<Error> find_absence(const Descriptor& operation,
                                                  const ProcessSet& set) const;
  void fail_for_absence();
  void commit_agreed();
  void abort(const Error& error);
  void leave(Rank rank);
  void shut_down_rank(Rank rank, const Error& error);
  void mark_gone(Rank rank);
  void halt(const Error& error);
  void broadcast(const std::optional<CoordinatorMessage>& message);
  /// Whether no request or error is pending, no rank has left, and the job is not aborted or
  /// halted.
  [[nodiscard]] bool is_idle() const;

  void check_heartbeats(Duration now);
  void check_deadlock(Duration now);
  std::optional<std::string> check_plans(Duration now);
  std::optional<std::string> check_stalls(Duration now);

  Peer& peer(Rank rank) { return peers_.at(static_cast<std::size_t>(rank)); }

  Topology topology_;
  SetRegistry sets_;
  GroupStates groups_;
  Settings settings_;
  Observer observer_;
  std::vector<Peer> peers_;
  /// The ranks that have left, in order. Errors name the first.
  std::vector<Rank> departed_;
  bool outlives_own_rank_ = false;
  bool aborted_ = false;
  bool halted_ = false;

  VoteTerms terms_;
  /// Whether all ranks could have voted on the latest batch, if there is one since `take_messages`.
  bool was_votable_ = false;
  RequestTable requests_;
  StateCache states_;
  /// For each process set that has CUDA plans.
  std::map<SetId, PlanMonitor> plans_;
  /// Scratch space, kept to reuse its allocation.
  std::vector<Entry> complete_;
  std::vector<Entry> agreed_;
  std::uint64_t next_batch_ = 0;
  std::vector<Envelope> out_;
};

}  // namespace roundel
