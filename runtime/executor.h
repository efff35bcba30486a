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
#include "ops/cuda/backend.h"
#include "ops/transport/fabric.h"
#include "runtime/handles.h"
#include "runtime/profiling/recorder.h"

namespace roundel {

/// Carries out the member's actions, in order and one at a time, and so is the only user of the
/// transports and the only completer of operations.
///
/// It has a thread of its own, but a caller that is waiting anyway does the work instead, which
/// saves two wake-ups and finds the tensors in its own cache. Thread-safe.
class Executor : NonMovable {
 public:
  struct Callbacks {
    std::function<void(Drain)> drained;
    /// A transport has failed by itself.
    std::function<void(const Error&)> broke;
  };

  /// While one exists, the executor's thread leaves new work to the thread that made it.
  class InlineWorker : NonMovable {
   public:
    explicit InlineWorker(Executor& executor);
    ~InlineWorker();

    /// Works or waits until `done` holds or about `max` has passed.
    void work_until(const std::atomic<bool>& done, Duration max, const WaitCallback& on_wait);

   private:
    Executor& executor_;
  };

  /// Makes the calling thread the worker if there is nothing to do. What is posted meanwhile waits.
  class Reservation : NonMovable {
   public:
    explicit Reservation(Executor& executor);
    ~Reservation();

    explicit operator bool() const { return is_held_; }
    /// Runs an operation that the coordinator does not know of.
    void run(const Batch& batch, Operation& operation, const WaitCallback& on_wait);

   private:
    Executor& executor_;
    bool is_held_ = false;
  };

  Executor(Rank rank, const Fabric& fabric, CudaBackend& cuda, Handles& handles,
           profiling::Recorder& recorder, Duration spin, Callbacks callbacks);
  ~Executor() { stop(); }

  void post(std::vector<Action> actions);
  /// Completes operations that the GPU is through with.
  void finish(const std::vector<OperationId>& ids);
  /// Fails them with `own`, or else with what has interrupted the job.
  void fail(const std::vector<OperationId>& ids, const std::optional<Error>& own);
  /// Finishes what has been posted or launched, and ends the thread.
  void stop();

  /// Whether the calling thread is in the middle of an action, so that it must not wait for one.
  [[nodiscard]] bool is_working_here() const { return worker_ == std::this_thread::get_id(); }

 private:
  void serve();
  /// Performs the next action. Returns with `lock` released.
  void work(std::unique_lock<std::mutex>& lock, const WaitCallback& on_wait);
  void perform(const Action& action, const WaitCallback& on_wait);
  void run(const Batch& batch, const WaitCallback& on_wait);
  /// Fails them for the exception that is being handled.
  void fail_in_transfer(std::span<Work* const> works);
  void drain(Drain drain, const WaitCallback& on_wait);
  void interrupt(const Error& error);
  std::optional<Error> interruption();
  /// Tells whoever should know that the queue or the worker has changed. Releases `lock`
  /// first, so that the woken thread does not run into it.
  void notify(std::unique_lock<std::mutex>& lock);

  Rank rank_;
  const Fabric& fabric_;
  CudaBackend& cuda_;
  Handles& handles_;
  profiling::Recorder& recorder_;
  Duration spin_;
  Callbacks callbacks_;

  std::mutex mutex_;
  std::deque<Action> queue_;
  std::optional<Error> interruption_;
  int inline_workers_ = 0;
  bool stopping_ = false;
  /// Written under the mutex. They are atomic so that they can be polled without it.
  std::atomic<std::thread::id> worker_;
  std::atomic<bool> has_work_ = false;
  std::condition_variable wake_thread_;
  std::condition_variable wake_inline_workers_;
  std::thread thread_;
};

}  // namespace roundel
