#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "launcher/cli/options.h"
#include "launcher/elastic/notes.h"
#include "launcher/job/root_cause_finder.h"

namespace roundel::launcher {

/// Decides which workers make up each epoch of an elastic job, and when the job is over. It takes
/// events and the time, and returns actions; it does no I/O.
///
/// An epoch only begins once every member of the last one waits for it or is gone, so two never
/// overlap. Its rank 0 always holds the state, which the others then get from there.
class Membership {
 public:
  struct Tell {
    WorkerId worker;
    Notice notice;
  };
  /// Its members, by rank, are to be given their places.
  struct Begin {};
  /// It has ended, or is to be killed.
  struct Lose {
    WorkerId worker;
    /// Empty if it has left with success.
    std::string account;
  };
  /// It has done nothing wrong, but is not needed, and has been told so if it listens.
  struct Release {
    WorkerId worker;
    bool is_listening;
  };
  struct Say {
    std::string line;
  };
  using Action = std::variant<Tell, Begin, Lose, Release, Say>;

  enum class Fate : std::uint8_t { success, error, killed };

  /// `gathering` is how long the first epoch waits for workers that are slow to start.
  Membership(const Elasticity& limits, Timeout gathering)
      : limits_(limits), first_gathering_(gathering) {}

  /// Its number must be higher than all before it.
  void add(WorkerId id, std::string host, Rank slot);
  /// One that is not wanted is let go at the next change of epoch.
  void set_wanted(WorkerId id, bool is_wanted) { workers_.at(id).is_wanted = is_wanted; }
  void hear(WorkerId id, const Report& report, Duration now);
  /// `what` follows its name, as in "was killed by SIGKILL". Does nothing if it is gone already.
  void lose(WorkerId id, Fate fate, const std::string& what);
  /// For a host that could not start its workers.
  void note_false_start(const std::string& account);
  /// `expects_more` says that hosts are on their way that have no workers yet.
  void advance(Duration now, bool expects_more);
  /// Ends the job, unless it is over already. Workers that wait, now or later, are told why.
  void fail(Cause cause);

  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }
  [[nodiscard]] int epoch() const { return epoch_; }
  /// Those of the latest epoch, by rank, even if they are gone.
  [[nodiscard]] const std::vector<WorkerId>& members() const { return members_; }
  [[nodiscard]] bool has(WorkerId id) const { return workers_.contains(id); }
  [[nodiscard]] bool has_waiting() const;
  [[nodiscard]] bool takes_workers() const { return !is_over_ && !is_trained_; }
  [[nodiscard]] bool is_over() const { return is_over_; }
  [[nodiscard]] const std::optional<Cause>& failure() const { return failure_; }

 private:
  enum class Stage : std::uint8_t { starting, waiting, placed, running, leaving, raised, finished };

  struct Worker {
    std::string host;
    Rank slot;
    Stage stage = Stage::starting;
    /// When it began to wait.
    Duration since{};
    bool is_wanted = true;
    /// In the latest epoch.
    std::optional<Rank> rank;
    bool holds_state = false;
    bool has_raised_bug = false;
  };

  struct Suspicion {
    Duration since;
    std::string error;
    int accusers = 0;
  };

  /// What has happened since the latest epoch began.
  struct Course {
    std::map<WorkerId, Suspicion> suspicions;
    /// Of the members that are gone.
    std::map<Rank, std::pair<Fate, std::string>> fates;
    std::optional<Cause> first_loss;
    /// The first that a member has left with, or died of after raising it.
    std::optional<Cause> first_error;
    std::int64_t commits = 0;
    bool is_change_announced = false;
    std::optional<Duration> short_since;
  };

  template <typename Predicate>
  [[nodiscard]] std::vector<WorkerId> select(Predicate predicate) const;
  [[nodiscard]] std::vector<WorkerId> members_in(Stage stage) const;
  [[nodiscard]] std::vector<WorkerId> live_members() const;
  [[nodiscard]] std::string name(WorkerId id) const;
  [[nodiscard]] std::vector<std::string> quitters() const;
  void tell(const std::vector<WorkerId>& ids, const Notice& notice);
  void release(WorkerId id);

  void hear_leaving(WorkerId id, const Report& report, Duration now);
  [[nodiscard]] std::optional<Cause> loss_that_spoils_the_result() const;
  void answer_finished();
  void check_for_end(bool expects_more);
  [[nodiscard]] bool is_gathering(Duration now, bool expects_more) const;
  void announce_change(Duration now, bool expects_more);
  void evict_absent(Duration now, Duration waited);
  void regroup(Duration now, bool expects_more);
  void endure_shortage(Duration now, std::size_t count);
  [[nodiscard]] bool check_for_loop();
  [[nodiscard]] std::vector<WorkerId> ranked(std::vector<WorkerId> ids) const;
  void begin(std::vector<WorkerId> members);

  const Elasticity& limits_;
  Timeout first_gathering_;
  /// Without those that are gone.
  std::map<WorkerId, Worker> workers_;
  std::vector<WorkerId> members_;
  int epoch_ = 0;
  Course course_;
  /// How many epochs in a row have ended in an error without a commit between.
  int setbacks_ = 0;
  /// The same, with at most one commit between.
  int stumbles_ = 0;
  /// Whether training has returned on all members.
  bool is_trained_ = false;
  bool is_over_ = false;
  std::optional<Cause> failure_;
  std::vector<Action> actions_;
};

}  // namespace roundel::launcher
