#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "bindings/tensorflow/call.h"

namespace roundel::tf {

/// Completes an asynchronous kernel. The argument is null on success.
using Finish = std::function<void(const OpError*)>;

/// Tracks the collectives of asynchronous kernels. No thread of the program waits for those, so
/// this class enforces their timeouts and tells the runtime when the rank is blocked, which
/// deadlock detection needs.
///
/// It also defers an op's error until the rest of the step has stopped, because TensorFlow starts
/// no node after one has failed. Otherwise ranks would stop at different nodes, and a collective
/// that only some ranks had reached would pair with the other ranks' next step.
///
/// Thread-safe. Its monitor thread sleeps while no operation is pending.
class PendingOps {
 public:
  /// Never destroyed, since the runtime may call back until the process ends.
  static PendingOps& instance();

  /// Calls `finish` exactly once, on any thread.
  void start(const Node& node, Context* context, const Finish& finish);

 private:
  using Clock = std::chrono::steady_clock;
  struct Op;
  using OpList = std::list<std::shared_ptr<Op>>;

  /// One run of a graph.
  struct Step {
    /// In order of submission.
    OpList pending;
    /// The operations whose errors are deferred.
    OpList failed;
    Clock::time_point last_change;
    /// Set after a deadlock or timeout, when other ranks may never submit the pending operations.
    bool must_cancel = false;
  };

  PendingOps() = default;

  void submit(const std::shared_ptr<Op>& op);
  void on_done(Op& op, const roundel_error* error);
  void monitor();
  /// Starts a wait for the oldest operation of a step that makes no progress.
  static void report_blocked(Step& step);
  /// Reports the deferred errors of a step that has stopped, or cancels what keeps them waiting.
  static void end_failed(Step& step, OpList& to_report);
  /// Calls `roundel_wait` on a new thread. Returns whether the thread has started.
  static bool start_wait(const std::shared_ptr<Op>& op, double timeout);

  std::mutex mutex_;
  std::condition_variable has_steps_;
  std::map<std::int64_t, Step> steps_;
  bool has_monitor_ = false;
};

}  // namespace roundel::tf
