#pragma once

#include <unistd.h>

#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"
#include "launcher/common/processes.h"
#include "launcher/job/agent_pool.h"
#include "launcher/job/output.h"
#include "launcher/job/records.h"

namespace roundel::launcher {

/// All that a job is run with.
struct Command {
  net::EventLoop& loop;
  const Options& options;
  const Settings& settings;
  AgentPool& agents;
  Signals& signals;
  Records& records;
};

/// The processes of a running job, from the launcher's side. It relays their output, passes signals
/// on to them, and ends them in stages. What a worker's end means for the job is for its owner to
/// decide.
class WorkerGroup : NonMovable {
 public:
  explicit WorkerGroup(const Command& command) : command_(command) {}

  /// For a process that `agent` is about to start. They are numbered in this order.
  WorkerId enlist(std::size_t agent, const std::string& host);
  void say(std::string_view line);
  /// For output that is no worker's.
  [[nodiscard]] LineTagger tagger(std::string tag);

  /// Waits for any event, at most for `limit`. Returns the agents' events other than output.
  std::vector<AgentPool::News> listen(Duration limit = kWaitPeriod);
  /// Acts on signals and deadlines. It is to be called after each `listen`.
  void attend();
  [[nodiscard]] Duration now() const { return now_; }

  /// Returns whether the worker has ended.
  bool note(Change change);
  /// For an agent that is lost. Returns the workers that were running under it.
  std::vector<WorkerId> write_off(std::size_t agent);
  /// "exited with status 1", and its last words.
  [[nodiscard]] std::string fate(WorkerId id, std::string_view circumstance = "") const;
  /// Whether it runs, or has output yet to come.
  [[nodiscard]] bool is_awaited(WorkerId id) const;
  [[nodiscard]] bool is_idle() const;
  /// Those that have been stopped for longer than `frozen_after`. A job that is stopped as a whole
  /// is only paused.
  [[nodiscard]] std::vector<WorkerId> frozen() const;
  [[nodiscard]] Timeout frozen_after() const;

  /// Kills one worker, with its process group, unless it ends by itself within `grace`.
  void evict(WorkerId id, Duration grace = {});
  /// The job has failed. Gives the workers time to notice before it stops them.
  void fail();
  /// Begins to end the workers. `cause` is reported unless the job has failed before.
  void stop(Cause cause, int exit_status = kExitFailure, int signal = SIGTERM);
  [[nodiscard]] bool is_sound() const { return phase_ == Phase::running; }
  [[nodiscard]] bool is_stopping() const { return phase_ >= Phase::stopping; }

  /// Once it is idle: completes `summary`, writes it, prints the first cause and returns the exit
  /// status. The summary's own cause counts unless `stop` has had one first.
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
    Duration last_awake{};
    /// Whether it, or something that it has started, has its output open.
    bool may_write = true;
    /// Until when that is waited for, once it has ended.
    Duration lingers_until{};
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
  void enter(Phase phase, Duration most);
  void kill();
  void pass_on(int signal);
  void check_deadlines();
  void check_workers();
  void deliver_the_rest();

  const Command& command_;
  Outlet outlet_{command_.loop};
  Sink output_{outlet_, STDOUT_FILENO};
  Sink errors_{outlet_, STDERR_FILENO};
  bool throttled_ = false;
  std::vector<Worker> workers_;

  Clock::time_point began_ = Clock::now();
  Stopwatch clock_;
  Duration now_{};
  Phase phase_ = Phase::running;
  Duration phase_ends_{};
  bool was_told_to_end_ = false;
  std::optional<Cause> cause_;
  int exit_status_ = kExitFailure;
};

}  // namespace roundel::launcher
