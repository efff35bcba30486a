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
  /// Null once it has been closed. Guarded by `Communicators`.
  ncclComm* handle = nullptr;
  std::vector<Rank> ranks;
  /// Tells it from others of the same ranks. Never 0.
  std::uint64_t serial = 0;
};

using SharedCommunicator = std::shared_ptr<Communicator>;

/// This rank's communicators, and the only caller of NCCL.
///
/// A process set gets one at its first batch, and a second for the members that are left while
/// others have joined. Batches have one order on all ranks, so the members make them at the same
/// point. The executor calls this; any thread may call `check_health` and `abort_all`.
class Communicators : NonMovable {
 public:
  /// `patience` bounds the calls that may wait for other ranks.
  Communicators(std::shared_ptr<Gpu> gpu, const Topology& topology, Duration patience, Log log);

  /// That of the ranks that take part. If they cannot have one, all of them throw a mismatch.
  SharedCommunicator find(const LaunchContext& launch_context);
  /// Returns once the calls are on the GPU's stream.
  void enqueue(const LaunchContext& launch_context, const Communicator& communicator,
               std::span<const Call> calls);
  /// Throws if it has failed.
  void check_health(const Communicator& communicator);

  // These are for an idle GPU. They let the other members have all that is on its way to them.
  void close(std::span<const Rank> members_of_set);
  void close_all();
  /// Makes NCCL's kernels quit, finished or not.
  void abort_all();

 private:
  struct OfSet {
    SharedCommunicator whole;
    SharedCommunicator partial;
    /// The previous `partial`, while its successor is being made.
    SharedCommunicator outgoing;
  };

  void make(const LaunchContext& launch_context, const SharedCommunicator& communicator);
  void await_ready(const LaunchContext& launch_context, const Communicator& communicator);
  /// Removes the communicators of the set with these members, or of all. Returns their handles.
  std::vector<ncclComm*> take(std::optional<std::span<const Rank>> members_of_set);
  void destroy(std::vector<ncclComm*> handles);
  void abort(std::vector<ncclComm*> handles);

  std::shared_ptr<Gpu> gpu_;
  const Topology& topology_;
  Duration patience_;
  Log log_;

  /// Held for each call of NCCL but the last on a communicator, and never for a wait.
  std::mutex mutex_;
  /// By their members, so that a send shares with all else that is between its two ranks.
  std::map<std::vector<Rank>, OfSet> sets_;
};

}  // namespace roundel::cuda
