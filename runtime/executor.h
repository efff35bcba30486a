#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "controller/actions.h"
#include "ops/collectives/fabric.h"
#include "ops/cuda/backend.h"
#include "runtime/handles.h"
#include "runtime/inspection/last_operation.h"
#include "runtime/profiling/operation_log.h"
#include "runtime/profiling/recorder.h"

namespace roundel {

/// Performs the controller's actions, in order and one at a time. Nothing else uses the transports
/// or completes operations.
///
/// The executor has its own thread, but an application thread that is waiting anyway does the work
/// instead. That saves two wake-ups, and the tensors are already in that thread's cache.
/// Thread-safe.
class Executor : NonMovable {
 public:
  struct Callbacks {
    std::function<void(Vote, const WaitCallback&)> vote;
    std::function<void(Drain)> drained;
    /// A transport has failed for a reason other than an abort.
    std::function<void(const Error&)> on_error;
  };

  /// While one exists, new work is left to the thread that created it, not the executor's thread.
  class InlineWorker : NonMovable {
   public:
    explicit InlineWorker(Executor& executor);
    ~InlineWorker();

    /// Performs actions, or waits for them, until `done` is set or about `max` has passed.
    void work_until(const std::atomic<bool>& done, Duration max, const WaitCallback& on_wait);

   private:
    Executor& executor_;
  };

  /// Gives the calling thread exclusive use of the executor, if that is idle. Actions that are
  /// posted meanwhile wait.
  class Reservation : NonMovable {
   public:
    explicit Reservation(Executor& executor);
    ~Reservation();

    explicit operator bool() const { return is_held_; }
    /// Runs an operation that was agreed by a vote, and has no handle.
    void run(const Batch& batch, Task& task, const WaitCallback& on_wait);
    /// Records the end of such an operation.
    void finish(const Work& work);

   private:
    Executor& executor_;
    bool is_held_ = false;
  };

  Executor(const Job& job, CudaBackend& cuda, Handles& handles, profiling::Recorder& recorder,
           Callbacks callbacks);
  ~Executor() { stop(); }

  void post(std::vector<Action> actions);
  /// Completes operations that the GPU has finished.
  void finish(const std::vector<OperationId>& ids);
  /// Fails operations on the GPU with `own`, or else with the error that interrupted the job.
  void fail(const std::vector<OperationId>& ids, const std::optional<Error>& own);
  /// Finishes what has been posted or launched, and ends the thread.
  void stop();

  /// Whether the calling thread is performing an action, and so must not wait for another.
  [[nodiscard]] bool is_working_here() const { return worker_ == std::this_thread::get_id(); }

  [[nodiscard]] const LastOperation& last_finished() const { return last_finished_; }

 private:
  void serve();
  /// Performs the next action. Returns with `lock` released.
  void work(std::unique_lock<std::mutex>& lock, const WaitCallback& on_wait);
  void perform(const Action& action, const WaitCallback& on_wait);
  void run(const Batch& batch, const WaitCallback& on_wait);
  void complete(std::span<Operation* const> operations);
  /// Fails the operations because of the exception that is being handled.
  void fail_in_transfer(std::span<Work* const> works);
  void drain(Drain drain, const WaitCallback& on_wait);
  void interrupt(const Error& error);
  std::optional<Error> interruption();
  /// Wakes the threads that wait for a change of the queue or the worker. Releases `lock` first, so
  /// that they do not block on it.
  void notify(std::unique_lock<std::mutex>& lock);

  Rank rank_;
  const Fabric& fabric_;
  CudaBackend& cuda_;
  Handles& handles_;
  profiling::Recorder& recorder_;
  profiling::OperationLog log_;
  Duration spin_;
  Callbacks callbacks_;
  LastOperation last_finished_;

  std::mutex mutex_;
  std::deque<Action> queue_;
  std::optional<Error> interruption_;
  int inline_workers_ = 0;
  bool stopping_ = false;
  /// Written under the mutex, and atomic so that they can be polled without it.
  std::atomic<std::thread::id> worker_;
  std::atomic<bool> has_work_ = false;
  std::condition_variable wake_thread_;
  std::condition_variable wake_inline_workers_;
  std::thread thread_;
};

}  // namespace roundel
