#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "ops/cuda/communicators.h"

namespace roundel::cuda {

/// A thread that tracks each batch from its launch until the GPU has finished with its tensors. It
/// polls, because a blocking CUDA wait cannot be cancelled. When the job is interrupted, it aborts
/// the communicators, even while the executor and the application are blocked. It also checks the
/// communicators of plans for errors. Thread-safe.
class Watchdog : NonMovable {
 public:
  struct Callbacks {
    std::function<void(const std::vector<OperationId>&)> done;
    /// The batch was interrupted. The error is set only if this batch caused the interruption.
    std::function<void(const std::vector<OperationId>&, const std::optional<Error>&)> failed;
    /// Reports a CUDA or NCCL failure. It must lead to a call of `CudaBackend::interrupt`.
    std::function<void(const Error&)> on_error;
    /// Returns the ranks that have reported `is_stuck`.
    std::function<std::vector<Rank>()> stuck_ranks;
  };

  struct Options {
    /// How long NCCL may take for one batch.
    Timeout nccl_timeout;
    /// How long the stream may take to drain after an abort.
    Duration cleanup_timeout;
    Log log;
  };

  Watchdog(const Gpu& gpu, Communicators& communicators, const Topology& topology,
           const std::atomic<bool>& interrupted, Options options, Callbacks callbacks);
  /// Call `await_idle` first.
  ~Watchdog();

  // The executor calls these for each batch, in this order.
  /// Throws if the job is interrupted. Otherwise the batch is sure to get a callback.
  void begin_launch(const LaunchContext& launch);
  /// `started` completes when the communicator's stream has stopped waiting for the application's
  /// streams.
  void set_started(SharedCommunicator communicator, Event started);
  /// `done` is null if the launch failed.
  void end_launch(Event done);

  /// Gives an operation that has been launched as a plan its callback. The coordinator, and not
  /// this thread, times it out. Throws if the job is interrupted.
  void track_plan(OperationId id, const Work& work, SharedCommunicator communicator);

  /// Reports a failure, unless the job is interrupted first. A peer error waits briefly for that.
  void report(const Error& error);
  /// Wakes the thread. Call this after setting `interrupted`.
  void wake();
  /// Returns once every batch has had its callback, and any abort is complete.
  void await_idle(const WaitCallback& on_wait);
  /// The events of the negotiated batches that a plan of `set` must wait for. In a group, as in
  /// PyTorch, a collective may overtake a send or receive.
  std::vector<Event> unfinished(SetId set);
  /// Whether a batch has been waiting for the application's kernels for half the timeout.
  [[nodiscard]] bool is_stuck() const { return is_stuck_; }
  /// From now on, aborts any plan that a graph replays, because the other ranks may be gone.
  void forbid_plans() { forbids_plans_ = true; }

 private:
  struct Progress {
    SharedCommunicator communicator;
    Event started;
    Event done;
    bool launch_ended = false;
  };

  struct PendingBatch {
    std::vector<OperationId> ids;
    SharedDescriptor first;
    std::vector<Rank> ranks;
    Progress progress;
    bool is_plan = false;
    std::optional<Error> failure;
    /// When it became the oldest batch on its stream.
    std::optional<Duration> first_since;
    /// When the stream was last seen waiting for the application's kernels.
    Duration last_waiting{};
  };

  void run();
  void poll();
  /// Returns whether the batch is done.
  bool poll(PendingBatch& batch, const Progress& progress, bool checks_health);
  void check_plans();
  void abort_pending();
  void drain_stream();
  [[nodiscard]] Error timeout_error(const PendingBatch& batch) const;

  Progress progress_of(const PendingBatch& batch);
  // These two need the lock.
  [[nodiscard]] bool needs_abort() const { return interrupted_ && has_launched_; }
  [[nodiscard]] bool is_idle() const { return pending_.empty() && !needs_abort(); }

  const Gpu& gpu_;
  Communicators& communicators_;
  const Topology& topology_;
  const std::atomic<bool>& interrupted_;
  Options options_;
  Callbacks callbacks_;

  std::mutex mutex_;
  std::condition_variable changed_;
  /// In launch order. Only the watchdog's thread removes entries.
  std::list<PendingBatch> pending_;
  /// The entry that the executor is launching, unless an abort has timed out on it.
  PendingBatch* launching_ = nullptr;
  /// Whether a batch has been launched since the last abort.
  bool has_launched_ = false;
  bool stopping_ = false;
  std::atomic<bool> is_stuck_ = false;
  std::atomic<bool> forbids_plans_ = false;

  // Only the watchdog's thread uses these.
  Stopwatch watch_;
  Duration last_activity_{};
  Duration last_health_check_{};
  std::thread thread_;
};

}  // namespace roundel::cuda
