#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/log.h"
#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"
#include "process_sets/topology.h"

namespace roundel::cuda {

struct Communicator {
  /// Null once the communicator is closed. Guarded by the mutex of `Communicators`.
  ncclComm* handle = nullptr;
  std::vector<Rank> ranks;
  /// Distinguishes communicators that have the same ranks. Never 0.
  std::uint64_t serial = 0;
};

using SharedCommunicator = std::shared_ptr<Communicator>;

/// Owns this rank's NCCL communicators, and makes every NCCL call.
///
/// A process set gets a communicator at its first batch, and a second one for its active members
/// while others have joined. All ranks run batches in one order, so they create it at the same
/// point. Any thread may call `check_health` and `abort_all`; only the executor calls the rest.
class Communicators : NonMovable {
 public:
  /// `cleanup_timeout` bounds closing and aborting, which may wait for other ranks.
  Communicators(std::shared_ptr<Gpu> gpu, const Topology& topology, Duration cleanup_timeout,
                Log log);

  /// Returns the active members' communicator. If they are incompatible, all throw a mismatch.
  SharedCommunicator get_or_create(const LaunchContext& launch);
  /// Returns once the calls are on the GPU's stream.
  void enqueue(const LaunchContext& launch, const Communicator& communicator,
               std::span<const Call> calls);
  /// Throws if the communicator has an asynchronous error.
  void check_health(const Communicator& communicator);

  // These two need an idle GPU. They flush the data that is still in transit to other members.
  void close(std::span<const Rank> members_of_set) { destroy(take(members_of_set)); }
  void close_all() { destroy(take(std::nullopt)); }
  /// Stops NCCL's kernels, whether or not they have finished.
  void abort_all() { abort(take(std::nullopt)); }

 private:
  struct SetEntry {
    SharedCommunicator full;
    SharedCommunicator partial;
    /// The previous `partial`, while its replacement is being created.
    SharedCommunicator previous;
  };

  void create(const LaunchContext& launch, const SharedCommunicator& communicator);
  void await_ready(const LaunchContext& launch, const Communicator& communicator);
  /// Removes one set's communicators, or all if no set is given, and returns their handles.
  std::vector<ncclComm*> take(std::optional<std::span<const Rank>> members_of_set);
  void destroy(std::vector<ncclComm*> handles);
  void abort(std::vector<ncclComm*> handles);

  std::shared_ptr<Gpu> gpu_;
  const Topology& topology_;
  Duration cleanup_timeout_;
  Log log_;

  /// Held for each NCCL call on a communicator that is still in `sets_`, but never during a wait.
  std::mutex mutex_;
  /// Keyed by members, so that all sends between two ranks, and a set of those two, share an entry.
  std::map<std::vector<Rank>, SetEntry> sets_;
};

}  // namespace roundel::cuda
