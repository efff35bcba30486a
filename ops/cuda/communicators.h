#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/log.h"
#include "ops/cuda/plan_launcher.h"
#include "process_sets/topology.h"

namespace roundel::cuda {

/// Creates, finds and closes this rank's NCCL communicators.
///
/// A process set gets a communicator at its first batch, a second one for its active members while
/// others have joined, and a third for its plans. All ranks run batches in one order, so they
/// create each at the same point. Any thread may call `plan_launchers` and `abort_all`; only the
/// executor calls the rest.
class Communicators : NonMovable {
 public:
  /// `cleanup_timeout` bounds closing and aborting, which may wait for other ranks.
  Communicators(std::shared_ptr<Gpu> gpu, const Topology& topology, Duration cleanup_timeout,
                Log log);

  // If the members' GPUs or NCCL versions are incompatible, these two throw a mismatch on all.
  /// Returns the active members' communicator.
  SharedCommunicator get_or_create(const LaunchContext& launch);
  SharedPlanLauncher get_or_create_plan_launcher(const LaunchContext& launch);

  std::vector<SharedPlanLauncher> plan_launchers();

  // These two need an idle GPU.
  /// Another set with the same members gets a new communicator at its next batch.
  void close(const ProcessSet& set) { close(take(&set)); }
  void close_all() { close(take(nullptr)); }
  void abort_all() { abort(take(nullptr)); }

 private:
  struct SetEntry {
    std::shared_ptr<const Workspace> workspace;
    SharedCommunicator full;
    SharedCommunicator partial;
    /// The previous `partial`, while its replacement is being created.
    SharedCommunicator previous;
    std::map<SetId, SharedPlanLauncher> plans;
  };

  /// Calls `access` on the set's entry, under the lock. Throws if an abort has erased the entries.
  template <typename Access>
  auto with_entry(const LaunchContext& launch, Access access);
  [[nodiscard]] SharedCommunicator make(const LaunchContext& launch,
                                        std::shared_ptr<const Workspace> workspace) const;
  void connect(const LaunchContext& launch, Communicator& communicator) const;
  /// Removes and returns one set's communicators, or all if no set is given.
  std::vector<SharedCommunicator> take(const ProcessSet* set);
  void close(const std::vector<SharedCommunicator>& communicators) const;
  void abort(const std::vector<SharedCommunicator>& communicators) const;

  std::shared_ptr<Gpu> gpu_;
  const Topology& topology_;
  Duration cleanup_timeout_;
  Log log_;

  std::mutex mutex_;
  /// Keyed by members, so that all sends between two ranks, and a set of those two, share an entry.
  std::map<std::vector<Rank>, SetEntry> sets_;
};

}  // namespace roundel::cuda
