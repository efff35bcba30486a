#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "base/settings.h"
#include "ops/cuda/watcher.h"
#include "ops/transport/fabric.h"

namespace roundel {

/// Runs the batches whose tensors are on a GPU. It loads nothing before the first such tensor.
///
/// Unlike a `Transport`, it only queues a batch, on a stream of its own, and says later when the
/// GPU is done. One stream for all sets gives NCCL the one order of launches that it needs.
class CudaBackend : NonMovable {
 public:
  using Callbacks = cuda::Watcher::Callbacks;

  CudaBackend(Rank rank, const Topology& topology, const Settings& settings, const Fabric& fabric,
              Duration spin, Callbacks callbacks);
  /// Every `Work` that it has admitted must be gone.
  ~CudaBackend();

  // Any thread may call these.
  /// Checks the tensors, and marks the point in the caller's stream at which they are ready.
  void admit(Work& work);
  /// Makes `stream`, and that of the work itself, wait for a work that has been launched.
  void order_after(const Work& work, void* stream);
  /// Makes every batch that has not had its callback fail, and later ones throw, until `rewind`.
  void interrupt();
  /// Returns once every batch has had its callback, and after an interruption once NCCL has let go.
  void await_idle(const WaitCallback& on_wait);

  // These are for the executor.
  /// Returns whether the batch is on the stream. Unless it throws, a callback follows either way.
  bool launch(const Batch& batch, std::span<Work* const> works, const ProcessSet& set,
              const WaitCallback& on_wait);
  /// Waits for the earlier batches, and throws if they may have failed.
  void flush(const WaitCallback& on_wait);
  /// All ranks call it at the same point, for a set that has been removed.
  void forget(std::span<const Rank> members, const WaitCallback& on_wait);
  /// Call it when idle. The next batches make new communicators.
  void rewind() { interrupted_ = false; }
  /// Call it when idle, after the last batch.
  void close();

 private:
  struct Session;

  Session& open(int ordinal);
  static void enqueue(Session& session, const cuda::LaunchContext& launch_context);

  Rank rank_;
  const Topology& topology_;
  const Settings& settings_;
  const Fabric& fabric_;
  Duration spin_;
  Callbacks callbacks_;

  std::atomic<bool> interrupted_ = false;
  /// Opening takes seconds, for which the control thread must not wait. So it reads `session_`.
  std::mutex opening_;
  std::unique_ptr<Session> owner_;
  std::atomic<Session*> session_ = nullptr;
};

}  // namespace roundel
