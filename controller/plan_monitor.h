#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "base/gpu_progress.h"
#include "base/settings.h"
#include "process_sets/process_set.h"
#include "process_sets/topology.h"

namespace roundel {

/// Checks, after the fact, that the members of one process set launch the same CUDA plans in the
/// same order. No rank asks before it launches, so the coordinator only sees the GPUs' logs.
///
/// A state machine without a clock. Not thread-safe.
class PlanMonitor {
 public:
  PlanMonitor(SharedSet set, Topology topology, const Settings& settings);

  /// Remembers a plan's name, for messages.
  void add(PlanId plan, const Descriptor& descriptor);
  /// Returns an error once it is known which members have launched a different plan.
  std::optional<Error> record(Rank from, const LaunchLog& log, Duration now);
  /// Reports that a rank has shut down, so that its log is final.
  void mark_gone(Rank rank);
  /// Returns an error if a launch can no longer finish, or has passed the deadline.
  std::optional<Error> check(Duration now, Timeout deadline);
  /// Returns a warning, once, for a launch that has been waiting for a while.
  std::optional<std::string> take_warning(Duration now);

 private:
  struct Member {
    std::uint64_t started = 0;
    std::uint64_t finished = 0;
    bool is_gone = false;
    /// Set if its log differs from `reference_`: the first such launch, and its entry there.
    std::optional<std::pair<std::uint64_t, LogEntry>> difference;
  };

  void compare(Member& member, const LaunchLog& log);
  [[nodiscard]] Error divergence() const;
  /// The members that the oldest unfinished launch waits for, and a sentence that says so.
  [[nodiscard]] std::pair<std::vector<Rank>, std::string> stall() const;
  [[nodiscard]] bool has_stalled_for(Timeout limit, Duration now) const;
  [[nodiscard]] std::string label(LogEntry entry) const;

  SharedSet set_;
  Topology topology_;
  Timeout warning_;
  std::map<PlanId, std::string> labels_;
  std::vector<Member> members_;
  /// The first report of each launch that some member has yet to finish, by the launch's number.
  std::map<std::uint64_t, LogEntry> reference_;

  /// The first launch in which members differ, and when that was noticed.
  std::optional<std::pair<std::uint64_t, Duration>> diverged_;
  std::uint64_t started_by_any_ = 0;
  std::uint64_t finished_by_all_ = 0;
  Duration last_progress_{};
  bool has_warned_ = false;
};

}  // namespace roundel
