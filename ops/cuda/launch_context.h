#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/batch.h"
#include "ops/collectives/collectives.h"

namespace roundel::cuda {

/// What a thread needs while it enqueues one batch of CUDA tensors. It owns nothing.
struct LaunchContext {
  const Batch& batch;
  Works works;
  /// The ranks that take part, and the CPU transports between them.
  const CollectiveContext& collective;
  const WaitCallback& on_wait;
  const std::atomic<bool>& interrupted;
  /// How long a wait polls before it sleeps.
  Duration spin;

  void throw_if_interrupted() const;
  /// Polls until `ready` holds. Throws if the job is aborted first.
  void await(const std::function<bool()>& ready) const;
  /// Runs a collective on host memory, among the same ranks. `rows` is as in `Batch`.
  void run_on_host(Work& work, const std::vector<std::int64_t>& rows = {}) const;
};

/// How long to sleep between polls: an eighth of the time waited so far, from 10 µs to 1 ms.
Duration poll_interval(Duration waited);

}  // namespace roundel::cuda
