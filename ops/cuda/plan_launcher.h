#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "ops/cuda/communicator.h"

namespace roundel::cuda {

/// Enqueues the plans of one process set, on any stream and without the other ranks' agreement.
///
/// The plans have a communicator and a staging buffer of their own, so that negotiated operations,
/// whose order differs from step to step, cannot get between them. They share those, and so each
/// launch follows the previous one, even on another stream. Thread-safe.
class PlanLauncher : public std::enable_shared_from_this<PlanLauncher>, NonMovable {
 public:
  /// `fabric` and `interrupted` must outlive the last launch.
  PlanLauncher(SharedCommunicator communicator, ProcessSet set, const Fabric& fabric, Rank rank,
               const std::atomic<bool>& interrupted, Duration spin);
  ~PlanLauncher();

  [[nodiscard]] SetId set() const { return set_.id; }
  [[nodiscard]] const SharedCommunicator& communicator() const { return communicator_; }

  /// Enqueues `work` on `stream`, or adds it to the graph that the stream is capturing. Returns an
  /// event that completes after it.
  Event launch(PlanId plan, Work& work, Stream stream);
  /// Makes later work on `stream` wait for the launches so far, except those of graphs.
  void make_stream_wait(Stream stream);
  /// Whether the GPU is in the middle of a launch.
  [[nodiscard]] bool is_running() const;
  /// Whether all launches have finished. A graph replay counts only once the GPU has reached it.
  bool is_idle();
  /// Throws if NCCL has failed, or if two launches have overlapped.
  void check_health();
  /// Returns the log if it has changed since the last call. One thread at a time may call this.
  std::optional<LaunchLog> take_log();

 private:
  /// The latest launch outside any capture, or within one.
  struct LastLaunch {
    std::uint64_t capture = 0;
    Stream stream = nullptr;
    Event done;
  };

  LastLaunch last_launch(std::uint64_t capture);

  SharedCommunicator communicator_;
  ProcessSet set_;
  WaitCallback on_wait_ = [] {};
  CollectiveContext collective_;
  const std::atomic<bool>& interrupted_;
  Duration spin_;
  DeviceLog* log_ = nullptr;
  LaunchLog reported_;

  /// Held for a whole launch, which may block while the stream is full.
  std::mutex launch_mutex_;
  /// Guards the next two.
  std::mutex mutex_;
  LastLaunch last_eager_;
  LastLaunch last_captured_;
};

using SharedPlanLauncher = std::shared_ptr<PlanLauncher>;

}  // namespace roundel::cuda
