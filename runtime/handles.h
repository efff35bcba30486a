#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/non_movable.h"
#include "base/time.h"
#include "ops/work.h"
#include "process_sets/process_set.h"

namespace roundel {

/// An operation as the caller describes it. `work` is the part that the collectives see.
struct Task {
  SharedSet set;
  Work work;
  /// Called with null on success, or else with the error.
  std::function<void(const Error*)> on_done;
  /// Whether its outputs are its inputs, and stay as they are: a send, or the root's broadcast.
  bool only_reads = false;
  /// The set that a `remove_set` removes.
  SharedSet removed_set;
};

/// A submitted task. Until `done` is set, only the executor touches the fields that change.
struct Operation : Task {
  explicit Operation(Task&& task) : Task(std::move(task)) {}

  OperationId id{};
  /// The result of an operation that moves no data, such as a new process set's id.
  std::int32_t value = 0;
  /// The `Batch::number` under which it ran.
  std::uint64_t batch = 0;
  /// Whether the operation is done or queued on a GPU. In the second case `work.gpu` has its event.
  std::atomic<bool> launched = false;
  std::atomic<bool> done = false;
  /// Whether the caller has given up the handle. Guarded by the mutex of `Handles`.
  bool released = false;
};

/// This rank's operations, from submission until they are both done and released. Thread-safe.
///
/// A name may be used again once its operation is launched and the application has since waited or
/// polled. That rule does not depend on timing, so submitting a name twice fails every time. In a
/// group, names may repeat.
class Handles : NonMovable {
 public:
  explicit Handles(OperationId first_id) : next_id_(first_id) {}

  /// Assigns the operation's id, and returns whether other operations are open. Throws if the name
  /// is in flight.
  bool open(const std::shared_ptr<Operation>& operation);
  /// Undoes `open`.
  void discard(const Operation& operation);

  /// Throws if the id is unknown or released.
  std::shared_ptr<Operation> find(OperationId id);
  /// Returns pointers that stay valid until the operations are completed.
  std::vector<Operation*> claim(std::span<const OperationId> ids);
  /// Marks operations as queued on the GPU, except those that have failed.
  void launch(std::span<Operation* const> operations);
  /// Marks operations as done. One whose `work.failure` is set fails, with its label added to the
  /// error.
  void complete(std::span<Operation* const> operations);

  /// Frees the names of launched operations. Called when the application has waited or polled.
  void free_names();
  void release(Operation& operation);
  /// The fast path of a wait: releases an operation that has succeeded. Otherwise returns false.
  bool release_if_succeeded(OperationId id);

  /// Whether no operation is open and no name in flight.
  bool is_empty();
  OperationId next_id();
  /// Returns the operations that are not done, oldest first.
  std::vector<SharedDescriptor> unfinished();

 private:
  // These need the lock.
  void free_name_soon(const Operation& operation);
  void erase_freed_names();

  std::mutex mutex_;
  OperationId next_id_;
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::unordered_map<OperationId, std::shared_ptr<Operation>> operations_{&nodes_};
  std::pmr::unordered_set<SharedDescriptor, PairingKey, PairingKey> names_{&nodes_};
  std::vector<SharedDescriptor> names_to_free_;
};

}  // namespace roundel
