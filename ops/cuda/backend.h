#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "base/settings.h"
#include "ops/collectives/fabric.h"
#include "ops/cuda/scan.h"
#include "ops/cuda/watchdog.h"

namespace roundel {

/// Runs batches of CUDA tensors through NCCL. It loads CUDA and NCCL at the first such tensor.
///
/// Unlike a `Transport`, it only enqueues a batch and reports completion through a callback. All
/// process sets share one stream, unless NCCL itself orders their launches.
class CudaBackend : NonMovable {
 public:
  using Callbacks = cuda::Watchdog::Callbacks;

  CudaBackend(Rank rank, const Topology& topology, const Settings& settings, const Fabric& fabric,
              Duration spin, Callbacks callbacks);
  /// Every `Work` passed to `prepare` must be destroyed first, because it holds the GPU's events.
  ~CudaBackend();

  // Any thread may call these.
  /// Whether this is a reduction that NCCL lacks. It runs on the host, so it cannot be a plan.
  static bool needs_host(const Descriptor& descriptor);
  /// Validates the tensors, and records the `ready` event on the caller's stream.
  void prepare(Work& work);
  /// Whether the work's stream is being captured into a CUDA graph.
  bool is_capturing(const GpuWork& work);
  /// Returns the launcher of a set for which a plan has been created, or null after an abort.
  cuda::SharedPlanLauncher find_plan_launcher(SetId set);
  /// Validates the tensors, and enqueues a plan on the work's own stream. With an `id`, a callback
  /// follows unless this throws.
  void launch_plan(cuda::PlanLauncher& launcher, PlanId plan, Work& work,
                   std::optional<OperationId> id);
  /// Makes both `stream` and the work's own stream wait for `work`, which must have been launched.
  void make_stream_wait(const Work& work, void* stream);
  /// Fails every unfinished batch, and makes later launches throw, until `rewind`.
  void interrupt();
  /// Waits until every batch has had its callback, the plans are idle and, after an interruption,
  /// NCCL is aborted.
  void await_idle(const WaitCallback& on_wait);
  /// Whether any process set has plans.
  bool has_plans();
  /// Whether the GPU has finished the launches of all plans, or the job is interrupted.
  bool are_plans_idle();
  /// Returns what has changed since the last call, if anything. One thread at a time may call this.
  std::optional<GpuProgress> take_progress();

  /// Returns the stream on which the gradients of a process set are reduced.
  void* gradient_stream(SetId set, int ordinal);
  /// Makes later work on `stream` wait for the work that is now on `earlier`.
  void order_streams(void* earlier, void* stream);
  /// Copies between the host and the GPU after the work on the stream, and waits for that.
  void copy(std::byte* to, const std::byte* from, std::size_t bytes, const GpuWork& where);
  /// Throws unless `ordinal` is this rank's GPU.
  std::unique_ptr<cuda::Scan> begin_scan(int ordinal, void* stream);
  /// Throws if the tensor is not in that GPU's memory, where a kernel could read it.
  void validate(int ordinal, const TensorView& view, DType dtype);
  /// The number of negotiated operations that have been launched.
  [[nodiscard]] std::uint64_t launch_count() const { return launch_count_; }

  // Only the executor calls these.
  /// Returns whether the batch was enqueued. Unless this throws, a callback follows in both cases.
  bool launch(const Batch& batch, std::span<Work* const> works, const ProcessSet& set,
              const WaitCallback& on_wait);
  /// Waits for the earlier batches, and throws if they may have failed.
  void flush(const WaitCallback& on_wait);
  /// Closes a removed set's communicators. All members call this between the same two batches.
  void close_set(const ProcessSet& set, const WaitCallback& on_wait);
  /// See `Watchdog::forbid_plans`.
  void forbid_plans();
  /// Ends an interruption. The backend must be idle. Later batches create new communicators.
  void rewind() { interrupted_ = false; }
  /// Closes all communicators. The backend must be idle, and no batch may follow.
  void close();

 private:
  struct DeviceState;

  DeviceState& open(int ordinal);
  /// Like `open`, but throws if this rank already uses another GPU.
  DeviceState& open_own(int ordinal);
  /// Returns the state of the work's GPU. Throws if the work's tensors are not valid there.
  DeviceState& validate(const Work& work);
  std::vector<cuda::SharedPlanLauncher> plan_launchers();
  // These two return an event that completes after the batch.
  static cuda::Event enqueue(DeviceState& state, const cuda::LaunchContext& launch);
  static cuda::Event create_plan(DeviceState& state, const cuda::LaunchContext& launch);

  Rank rank_;
  const Topology& topology_;
  const Settings& settings_;
  const Fabric& fabric_;
  Duration spin_;
  Callbacks callbacks_;

  std::atomic<bool> interrupted_ = false;
  std::atomic<std::uint64_t> launch_count_ = 0;
  bool reported_stuck_ = false;
  /// Opening the GPU takes seconds, so the control thread reads `state_` instead of locking this.
  std::mutex open_mutex_;
  std::unique_ptr<DeviceState> owned_state_;
  std::atomic<DeviceState*> state_ = nullptr;
};

}  // namespace roundel
