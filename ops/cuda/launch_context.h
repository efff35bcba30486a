#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/batch.h"
#include "ops/collectives/collectives.h"

namespace roundel::cuda {

/// One batch of CUDA tensors, for as long as the executor takes to queue it on the GPU.
struct LaunchContext {
  const Batch& batch;
  Works works;
  /// Who takes part, and the CPU transports between them.
  const CollectiveContext& context;
  const WaitCallback& on_wait;
  const std::atomic<bool>& interrupted;
  /// How long a wait polls before it sleeps.
  Duration spin;

  void throw_if_interrupted() const;
  /// Polls until `ready` holds. Throws if the job is aborted first.
  void await(const std::function<bool()>& ready) const;
  /// Runs a collective on host memory, among the same ranks. `rows` is as in `Batch`.
  void run_on_host(Work& work, std::vector<std::int64_t> rows = {}) const;
};

/// How long to sleep between two polls, so as to overshoot a wait by an eighth at most.
Duration nap_after(Duration waited);

}  // namespace roundel::cuda
