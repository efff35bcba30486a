#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "launcher/cli/options.h"
#include "launcher/elastic/failure_log.h"
#include "launcher/elastic/worker_messages.h"
#include "launcher/job/job_files.h"

namespace roundel::launcher {

/// Decides which workers are the members of each epoch of an elastic job, and when the job is over.
/// It takes events and the time, returns actions, and does no I/O.
///
/// An epoch begins only when every member of the previous one is waiting or gone, so epochs never
/// overlap. Rank 0 holds the training state, and the other ranks copy it from there. But while a
/// job with `--respawn` keeps its size, the survivors keep their ranks, and any rank may be new.
class Membership {
 public:
  struct Notify {
    WorkerId worker;
    Notice notice;
  };
  /// Send each of `members()` its rank in the new epoch.
  struct BeginEpoch {};
  /// The worker has ended, or must be killed.
  struct WorkerLost {
    WorkerId worker;
    /// Empty if the worker exited with success.
    std::string description;
  };
  /// The worker is healthy but not needed. If it `is_listening`, it has been told to exit.
  struct Release {
    WorkerId worker;
    bool is_listening;
  };
  struct Print {
    std::string line;
  };
  using Action = std::variant<Notify, BeginEpoch, WorkerLost, Release, Print>;

  enum class Outcome : std::uint8_t { success, error, killed };

  /// `start_timeout` is how long the first epoch waits for workers that are slow to start.
  Membership(const ElasticOptions& limits, Timeout start_timeout)
      : limits_(limits), start_timeout_(start_timeout) {}

  /// `id` must be higher than all earlier ids.
  void add(WorkerId id, std::string host, Rank slot);
  /// A worker that is not wanted is released at the next change of epoch.
  void set_wanted(WorkerId id, bool is_wanted) { workers_.at(id).is_wanted = is_wanted; }
  void handle_report(WorkerId id, const Report& report, Duration now);
  /// `what` follows the worker's name, as in "was killed by SIGKILL". Ignores an unknown worker.
  void remove_worker(WorkerId id, Outcome outcome, const std::string& what);
  /// For a host that could not start its workers.
  void record_start_failure(const std::string& description);
  /// `expects_more` means that some hosts are starting and have no workers yet.
  void advance(Duration now, bool expects_more);
  /// Fails the job, unless it is already over. Workers that wait, now or later, get the reason.
  void fail(Cause cause);

  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }
  [[nodiscard]] int epoch() const { return epoch_; }
  /// The latest epoch's members by rank, including those that have since ended.
  [[nodiscard]] const std::vector<WorkerId>& members() const { return members_; }
  [[nodiscard]] bool has(WorkerId id) const { return workers_.contains(id); }
  [[nodiscard]] bool is_member(WorkerId id) const { return has(id) && workers_.at(id).rank; }
  /// Whether a worker other than a spare waits for a rank.
  [[nodiscard]] bool has_waiting() const;
  /// How many workers the job may have now, spares included.
  [[nodiscard]] Rank capacity() const;
  [[nodiscard]] bool accepts_workers() const { return !is_over_ && !is_trained_; }
  [[nodiscard]] bool is_over() const { return is_over_; }
  [[nodiscard]] const std::optional<Cause>& failure() const { return failure_; }
  [[nodiscard]] const std::vector<Failure>& failures() const { return failures_.entries(); }

 private:
  enum class Stage : std::uint8_t { starting, waiting, placed, running, leaving, raised, finished };

  struct Worker {
    std::string host;
    Rank slot;
    Stage stage = Stage::starting;
    /// When the worker began to wait.
    Duration since{};
    bool is_wanted = true;
    /// The rank in the latest epoch, if the worker is a member.
    std::optional<Rank> rank;
    bool holds_state = false;
    bool has_raised_bug = false;
  };

  struct Suspect {
    Duration since;
    std::string error;
    int reporters = 0;
  };

  /// What has happened since the latest epoch began.
  struct EpochState {
    std::map<WorkerId, Suspect> suspects;
    /// How each former member ended, with a description.
    std::map<Rank, std::pair<Outcome, std::string>> outcomes;
    std::optional<Cause> first_loss;
    /// The first error with which a member left the epoch, or exited after raising it.
    std::optional<Cause> first_error;
    std::int64_t commits = 0;
    bool is_change_announced = false;
    std::optional<Duration> shortage_since;
  };

  template <typename Predicate>
  [[nodiscard]] std::vector<WorkerId> select(Predicate predicate) const;
  [[nodiscard]] std::vector<WorkerId> members_in(Stage stage) const;
  [[nodiscard]] std::vector<WorkerId> live_members() const;
  [[nodiscard]] std::string name(WorkerId id) const;
  [[nodiscard]] std::vector<std::string> clean_exits() const;
  [[nodiscard]] std::size_t max_members() const;
  void notify(const std::vector<WorkerId>& ids, const Notice& notice);
  void release(WorkerId id);

  void handle_leaving(WorkerId id, const Report& report, Duration now);
  [[nodiscard]] std::optional<Cause> fatal_loss_after_training() const;
  void answer_finished();
  void check_for_end(bool expects_more);
  [[nodiscard]] bool awaits_more_workers(Duration now, bool expects_more) const;
  void announce_change(Duration now, bool expects_more);
  void evict_unresponsive(Duration now, Duration waited);
  void try_next_epoch(Duration now, Duration waited, bool expects_more);
  [[nodiscard]] bool awaits_replacement(Duration waited, bool expects_more) const;
  void fail_for_lack_of_respawns(const RespawnOptions& respawn);
  void handle_shortage(Duration now, std::size_t count);
  [[nodiscard]] bool handle_repeated_failures();
  [[nodiscard]] std::vector<WorkerId> in_rank_order(std::vector<WorkerId> ids) const;
  [[nodiscard]] std::vector<WorkerId> in_same_ranks(const std::vector<WorkerId>& ids) const;
  void begin_epoch(std::vector<WorkerId> members);

  const ElasticOptions& limits_;
  Timeout start_timeout_;
  /// Only the live workers.
  std::map<WorkerId, Worker> workers_;
  std::vector<WorkerId> members_;
  std::vector<std::string> member_hosts_;
  int epoch_ = 0;
  EpochState current_;
  FailureLog failures_;
  /// How many workers have been lost. Each counts against `--respawn`.
  int losses_ = 0;
  /// How many epochs in a row have ended in an error without a commit between.
  int failures_without_commit_ = 0;
  /// The same count, but allowing one commit between errors.
  int failures_with_one_commit_ = 0;
  /// Whether training has returned on all members.
  bool is_trained_ = false;
  bool is_over_ = false;
  std::optional<Cause> failure_;
  std::vector<Action> actions_;
};

}  // namespace roundel::launcher
