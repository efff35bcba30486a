#pragma once

#include <unistd.h>

#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"
#include "launcher/common/processes.h"
#include "launcher/job/agent_pool.h"
#include "launcher/job/inspection.h"
#include "launcher/job/job_files.h"
#include "launcher/job/output.h"

namespace roundel::launcher {

/// The launcher's objects that a running job uses.
struct JobContext {
  net::EventLoop& loop;
  const Options& options;
  const Settings& settings;
  AgentPool& agents;
  Signals& signals;
  JobFiles& files;
};

/// The launcher's view of a running job's workers. It relays their output, forwards signals to
/// them, and stops them in stages. Its owner decides what a worker's exit means for the job.
class WorkerGroup : NonMovable {
 public:
  explicit WorkerGroup(const JobContext& context) : context_(context) {}

  /// Registers a worker that `agent` is about to start. Ids are assigned in this order.
  WorkerId add(std::size_t agent, const std::string& host);
  void print(std::string_view line);
  /// For output that comes from no worker, such as mpirun's.
  [[nodiscard]] LineTagger tagger(std::string tag);

  /// Waits for any event, at most for `limit`. Returns the agents' events other than output.
  std::vector<AgentEvent> wait_for_events(Duration limit = kWaitPeriod);
  /// Handles signals and deadlines. Call it after each `wait_for_events`.
  void advance();
  [[nodiscard]] Duration now() const { return now_; }

  /// Returns whether the worker has ended.
  bool record_status(StatusChange change);
  /// Marks the running workers of a lost agent as ended, and returns them.
  std::vector<WorkerId> mark_lost(std::size_t agent);
  /// Returns text such as "exited with status 1", with the last line on stderr after an error.
  [[nodiscard]] std::string describe_end(WorkerId id, std::string_view circumstance = "") const;
  /// Whether the worker is running, or may still have output to relay.
  [[nodiscard]] bool is_awaited(WorkerId id) const;
  [[nodiscard]] bool is_idle() const;
  /// The workers that have been stopped for longer than `frozen_after`. If all workers are stopped,
  /// the job is only suspended and none is frozen.
  [[nodiscard]] std::vector<WorkerId> frozen() const;
  [[nodiscard]] Timeout frozen_after() const;

  /// Kills one worker, with its process group, unless it ends by itself within `grace`.
  void evict(WorkerId id, Duration grace = {});
  /// Marks the job as failed. The workers get time to report their own errors before `stop`.
  void fail();
  /// Sends `signal`, and SIGKILL after the grace period. An earlier failure overrides `cause`.
  void stop(Cause cause, int exit_status = kExitFailure, int signal = SIGTERM);
  [[nodiscard]] bool is_healthy() const { return phase_ == Phase::running; }
  [[nodiscard]] bool is_stopping() const { return phase_ >= Phase::stopping; }

  /// Call once `is_idle`. Completes and writes `summary`, prints the root cause, and returns the
  /// exit status. A cause that `stop` has recorded overrides the summary's.
  int finish(Summary summary);

 private:
  enum class Phase : std::uint8_t { running, failing, stopping, killing };

  struct Worker {
    std::size_t agent;
    LineTagger output;
    LineTagger errors;
    Summary::RankEnd end;
    bool running = true;
    bool stopped = false;
    Duration last_running{};
    /// Whether the worker or a descendant still has an output pipe open.
    bool may_write = true;
    /// After the worker's exit, the deadline for those pipes to close.
    Duration drain_until{};
    bool is_evicted = false;
    std::optional<Duration> kill_at;
  };

  Worker& worker(WorkerId id) { return workers_.at(static_cast<std::size_t>(id)); }
  [[nodiscard]] const Worker& worker(WorkerId id) const {
    return workers_.at(static_cast<std::size_t>(id));
  }
  [[nodiscard]] std::vector<WorkerId> ids() const;

  void wait(Duration limit = kWaitPeriod);
  void relay(const Output& output);
  void finish_lines(WorkerId id);
  void enter(Phase phase, Duration limit);
  void kill();
  void handle_signal(int signal);
  void advance_inspection();
  void check_deadlines();
  void check_workers();
  void flush_remaining_output();

  const JobContext& context_;
  OutputQueue queue_{context_.loop};
  OutputStream output_{queue_, STDOUT_FILENO};
  OutputStream errors_{queue_, STDERR_FILENO};
  bool throttled_ = false;
  std::vector<Worker> workers_;
  InspectionServer inspection_server_{context_.loop};
  std::optional<InspectionRound> inspection_;

  Clock::time_point began_ = Clock::now();
  Stopwatch clock_;
  Duration now_{};
  Phase phase_ = Phase::running;
  Duration phase_ends_{};
  bool is_cancelled_ = false;
  bool has_timed_out_ = false;
  std::optional<Cause> cause_;
  int exit_status_ = kExitFailure;
};

}  // namespace roundel::launcher
