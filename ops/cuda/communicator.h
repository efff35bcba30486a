#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"

namespace roundel::cuda {

/// One NCCL communicator. One thread at a time connects and enqueues. Any thread may call the rest.
class Communicator : public std::enable_shared_from_this<Communicator>, NonMovable {
 public:
  /// `serial` distinguishes communicators that have the same ranks, and is never 0.
  Communicator(std::shared_ptr<Gpu> gpu, std::shared_ptr<const Workspace> workspace,
               std::vector<Rank> ranks, std::uint64_t serial);

  [[nodiscard]] Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] const Workspace& workspace() const { return *workspace_; }
  [[nodiscard]] const std::vector<Rank>& ranks() const { return ranks_; }
  [[nodiscard]] std::uint64_t serial() const { return serial_; }

  /// Creates the NCCL communicator, together with the other ranks.
  void connect(const LaunchContext& launch);
  /// Returns once the calls are on `stream`.
  void enqueue(const LaunchContext& launch, Stream stream, std::span<const Call> calls);
  /// Throws if NCCL has an asynchronous error. Returns false if a call is in the way of the check.
  bool check_health();

  /// Keeps `owner` and this object alive for as long as the graph that `stream` is capturing.
  void attach_to_graph(Stream stream, std::shared_ptr<void> owner);
  /// Whether such a graph still exists. NCCL cannot free the communicator until none does.
  [[nodiscard]] bool has_graphs() const { return graphs_ > 0; }

  // These two may hang, so they need a thread of their own.
  /// Flushes the data that is still in transit to other ranks. The GPU must be done with it.
  void close(Duration timeout);
  /// Stops NCCL's kernels, whether or not they have finished. NCCL wants no other call under way.
  /// But one that outlasts `grace` is waiting for a lost rank or a full stream, and only this ends
  /// it.
  void abort(Duration grace);

 private:
  /// Takes the lock for a call. Throws if the communicator is closed.
  std::unique_lock<std::timed_mutex> lock_if_open();
  Status initialize(const UniqueId& id, std::size_t member);
  void await_ready(const LaunchContext& launch);
  ncclComm* take_handle(Duration grace);

  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<const Workspace> workspace_;
  std::vector<Rank> ranks_;
  std::uint64_t serial_;

  /// Held for each NCCL call, but not between the polls of a wait.
  std::timed_mutex mutex_;
  std::atomic<ncclComm*> handle_ = nullptr;
  std::atomic<bool> is_closed_ = false;
  std::atomic<int> graphs_ = 0;
};

using SharedCommunicator = std::shared_ptr<Communicator>;

}  // namespace roundel::cuda
