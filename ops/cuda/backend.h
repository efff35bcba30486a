#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "base/settings.h"
#include "ops/cuda/watchdog.h"
#include "ops/transport/fabric.h"

namespace roundel {

/// Runs batches of CUDA tensors through NCCL. It loads CUDA and NCCL at the first such tensor.
///
/// Unlike a `Transport`, it only enqueues a batch and reports completion through a callback. All
/// process sets share one stream, because NCCL needs the same launch order on every rank.
class CudaBackend : NonMovable {
 public:
  using Callbacks = cuda::Watchdog::Callbacks;

  CudaBackend(Rank rank, const Topology& topology, const Settings& settings, const Fabric& fabric,
              Duration spin, Callbacks callbacks);
  /// Every `Work` passed to `prepare` must be destroyed first, because it holds the GPU's events.
  ~CudaBackend();

  // Any thread may call these.
  /// Validates the tensors, and records the `ready` event on the caller's stream.
  void prepare(Work& work);
  /// Makes both `stream` and the work's own stream wait for `work`, which must have been launched.
  void make_stream_wait(const Work& work, void* stream);
  /// Fails every unfinished batch, and makes later launches throw, until `rewind`.
  void interrupt();
  /// Waits until every batch has had its callback and, after an interruption, NCCL is aborted.
  void await_idle(const WaitCallback& on_wait);

  // Only the executor calls these.
  /// Returns whether the batch was enqueued. Unless this throws, a callback follows in both cases.
  bool launch(const Batch& batch, std::span<Work* const> works, const ProcessSet& set,
              const WaitCallback& on_wait);
  /// Waits for the earlier batches, and throws if they may have failed.
  void flush(const WaitCallback& on_wait);
  /// Closes a removed set's communicators. All ranks call this between the same two batches.
  void close_set(std::span<const Rank> members, const WaitCallback& on_wait);
  /// Ends an interruption. The backend must be idle. Later batches create new communicators.
  void rewind() { interrupted_ = false; }
  /// Closes all communicators. The backend must be idle, and no batch may follow.
  void close();

 private:
  struct DeviceState;

  DeviceState& open(int ordinal);
  static void enqueue(DeviceState& state, const cuda::LaunchContext& launch);

  Rank rank_;
  const Topology& topology_;
  const Settings& settings_;
  const Fabric& fabric_;
  Duration spin_;
  Callbacks callbacks_;

  std::atomic<bool> interrupted_ = false;
  /// Opening the GPU takes seconds, so the control thread reads `state_` instead of locking this.
  std::mutex open_mutex_;
  std::unique_ptr<DeviceState> owned_state_;
  std::atomic<DeviceState*> state_ = nullptr;
};

}  // namespace roundel
