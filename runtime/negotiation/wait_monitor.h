#pragma once

#include <optional>

#include "runtime/init/job.h"
#include "runtime/negotiation/negotiator.h"

namespace roundel {

/// Monitors one thread's wait for one operation. It handles the timeout and Ctrl-C, and tells the
/// coordinator that this rank is blocked. Only the waiting thread calls it.
///
/// A wait ends only when its operation does, so nothing touches the tensors afterwards. To end a
/// wait early, the monitor cancels the request. If that has no effect because the coordinator or a
/// peer in the transfer has stopped, the monitor aborts the job, which needs no other rank's help.
class WaitMonitor {
 public:
  /// `descriptor` and `set` are those of the operation that is waited for.
  WaitMonitor(const Job& job, Negotiator& negotiator, const Descriptor& descriptor,
              const ProcessSet& set, Timeout timeout, const InterruptCheck& interrupted);

  /// Tells the operation's id once it is submitted. Before that, it can only be in a vote.
  void follow(OperationId id);

  /// How long to wait before the next `check`.
  [[nodiscard]] Duration slice() const;
  void check();

  [[nodiscard]] Duration elapsed() { return watch_.elapsed(); }
  /// Whether the monitor has had to abort the job.
  [[nodiscard]] bool has_aborted() const { return forced_.has_value(); }
  /// The error to raise in place of the operation's own outcome, if any.
  [[nodiscard]] std::optional<Error> overriding_error(bool has_failed) const;

 private:
  /// Has the coordinator ask for the stacks of the missing ranks in time for the error.
  void announce_timeout();
  void give_up(std::string reason);
  void cancel(const std::string& reason);
  void force_end(ControllerClient& client, std::vector<Rank> suspects, std::string_view fault);

  const Job& job_;
  Negotiator& negotiator_;
  const Descriptor& descriptor_;
  const ProcessSet& set_;
  std::optional<OperationId> id_;
  Timeout timeout_;
  const InterruptCheck& check_interrupt_;

  Stopwatch watch_;
  Duration now_{};
  Duration next_callback_ = kWaitPeriod;
  bool has_recalled_ = false;
  bool has_announced_timeout_ = false;
  bool reported_blocked_ = false;
  bool interrupted_ = false;

  /// Why this rank has given up, if it has.
  std::optional<std::string> reason_;
  Duration gave_up_at_{};
  std::optional<Error> forced_;
};

}  // namespace roundel
