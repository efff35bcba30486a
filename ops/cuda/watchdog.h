#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "ops/cuda/communicators.h"

namespace roundel::cuda {

/// A thread that follows batches from their launch until the GPU is through with their tensors.
/// It polls, since a blocking wait could not be ended. When the job is interrupted, it aborts the
/// communicators, whatever the executor and the program are blocked in. Thread-safe.
class Watcher : NonMovable {
 public:
  struct Callbacks {
    std::function<void(const std::vector<OperationId>&)> done;
    /// The batch was interrupted. It comes with an error if it was the cause.
    std::function<void(const std::vector<OperationId>&, const std::optional<Error>&)> failed;
    /// Must lead to an interruption.
    std::function<void(const Error&)> broke;
  };

  struct Options {
    /// How long NCCL may take over a batch.
    Timeout deadline;
    /// How long the stream may take to run dry after an abort.
    Duration patience;
    Log log;
  };

  Watcher(const Gpu& gpu, Communicators& communicators, const Topology& topology,
          const std::atomic<bool>& interrupted, Options options, Callbacks callbacks);
  /// It must be idle.
  ~Watcher();

  // The executor calls these for each batch, in this order.
  /// Throws if the job is interrupted. Otherwise the batch is sure to get a callback.
  void begin(const LaunchContext& launch_context);
  /// `started` marks the end of the wait for the program's streams.
  void start(SharedCommunicator communicator, Event started);
  /// `done` is null if nothing was queued, or after `report`.
  void seal(Event done);

  /// Interrupts the job over this failure, unless the real cause comes to light.
  void report(const Error& error);
  /// Call it once `interrupted` is set.
  void wake();
  /// Returns once every batch has had its callback, and any abort is complete.
  void await_idle(const WaitCallback& on_wait);

 private:
  struct Progress {
    SharedCommunicator communicator;
    Event started;
    Event done;
    bool sealed = false;
  };

  struct Flight {
    std::vector<OperationId> ids;
    SharedDescriptor first;
    std::vector<Rank> ranks;
    Progress progress;
    std::optional<Error> failure;
  };

  void serve();
  void follow_oldest();
  void clear_away();
  void await_dry_stream();
  [[nodiscard]] Error overdue(const Flight& flight) const;

  Progress progress_of(const Flight& flight);
  // These need the lock.
  [[nodiscard]] bool must_clear() const { return interrupted_ && has_run_; }
  [[nodiscard]] bool is_idle() const { return flights_.empty() && !must_clear(); }

  const Gpu& gpu_;
  Communicators& communicators_;
  const Topology& topology_;
  const std::atomic<bool>& interrupted_;
  Options options_;
  Callbacks callbacks_;

  std::mutex mutex_;
  std::condition_variable changed_;
  /// In the order of the stream. Only the watcher's thread removes them.
  std::deque<Flight> flights_;
  /// Whether there has been a batch since the last abort.
  bool has_run_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace roundel::cuda
