#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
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

/// What a caller asks for.
struct Task {
  SharedSet set;
  Work work;
  /// Gets null on success.
  std::function<void(const Error*)> on_done;
};

/// One submitted task. Until it is `done`, only the executor touches what is not constant.
struct Operation : Task {
  explicit Operation(Task&& task) : Task(std::move(task)) {}

  OperationId id{};
  /// See `Finish::value`.
  std::int32_t value = 0;
  /// Whether it is done, or else queued on a GPU, so that `work.gpu` has its event.
  std::atomic<bool> launched = false;
  std::atomic<bool> done = false;
  /// Whether nobody will ask for the result any more. Guarded by `Handles`.
  bool released = false;
};

/// This rank's operations, from submission until they are both done and released. Thread-safe.
///
/// A name is free again once its operation is launched and the program has since waited or polled.
/// That does not depend on timing, so a program that submits a name twice is refused every time.
class Handles : NonMovable {
 public:
  explicit Handles(OperationId first_id) : next_id_(first_id) {}

  /// Gives the operation its ticket, and returns whether others are open. Throws if its name is in
  /// flight.
  bool open(const std::shared_ptr<Operation>& operation);
  /// Undoes `open`.
  void discard(const Operation& operation);

  /// Throws if the ticket is unknown or released.
  std::shared_ptr<Operation> find(OperationId id);
  /// They stay valid until they are completed.
  std::vector<Operation*> claim(std::span<const OperationId> ids);
  /// Their batch is on a GPU's stream. Those that have failed are passed over.
  void launch(std::span<Operation* const> operations);
  /// Each fails if its `work.failure` is set, to which this adds its name.
  void complete(std::span<Operation* const> operations);

  /// Called when the program has waited or polled.
  void free_names();
  void release(Operation& operation);
  /// All there is to a wait for an operation that has succeeded. Otherwise it does nothing.
  bool release_if_succeeded(OperationId id);

  /// Whether no operation is open and no name in flight.
  bool is_empty();
  OperationId next_id();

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
