#pragma once

#include <boost/container/small_vector.hpp>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "bindings/python/native/block.h"
#include "bindings/python/native/framework.h"
#include "bindings/python/native/python.h"

// The module's functions. `roundel/_native.pyi` documents them.
namespace roundel::python {

/// What the runtime uses or fills in until an operation is done, or left to a stream.
struct Flight {
  Ref framework;
  /// The inputs, then the outputs unless those are the inputs or the blocks. Keeping their tuples
  /// instead would make Python's garbage collector run.
  boost::container::small_vector<Ref, 2> tensors;
  /// Their memory, which a program can take from a tensor by assigning to its `data`.
  boost::container::small_vector<Ref, 2> memory;
  bool in_place = false;
  std::vector<Block> blocks;
  std::vector<std::int64_t> received_splits;
  /// Makes the user's result out of the outputs. If None, that is the first. If null, it is all.
  Ref present;

  std::optional<std::int32_t> gpu;
  Framework::Stream stream;
  /// On a GPU, these take the place of the blocks.
  std::vector<Ref> made;
  /// What making one has raised.
  SavedException failure;
};

using PendingOps = std::unordered_map<roundel_handle, Flight>;

Ref make_shortcut_type();

/// The module's state, guarded by the GIL.
struct Module {
  Ref buffer_type = Block::make_type();
  Ref shortcut_type = make_shortcut_type();
  /// Kept here, not in Python, where a KeyboardInterrupt could come between a submission and the
  /// line that keeps its tensors alive.
  PendingOps pending_ops;
  /// Empty flights, since a burst's worth is more than `malloc` keeps at hand.
  std::vector<PendingOps::node_type> spare_flights;
  /// The handles whose flights some thread has taken out to wait for.
  std::vector<roundel_handle> awaited;
  /// Handles up to this one are from before a shutdown.
  roundel_handle last_stale = 0;
  roundel_handle last_submitted = 0;
  unsigned long main_thread = 0;
};

using Function = Ref(Module&, Arguments);

// job.cc
Function version, mpi_built, nccl_built, init, shutdown, is_initialized, info, abort, reset, join;
Function add_process_set, remove_process_set, switch_timeline, report;
// collectives.cc
Function framework, address, run, submit, wait, poll;
// shortcut.cc
Function shortcut;
// store.cc
Function store_set, store_get, store_delete, store_add, store_compare_set;

}  // namespace roundel::python
