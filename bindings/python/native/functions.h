#pragma once

#include <boost/container/small_vector.hpp>
#include <optional>
#include <unordered_map>
#include <vector>

#include "bindings/python/native/block.h"
#include "bindings/python/native/framework.h"
#include "bindings/python/native/python.h"
#include "bindings/python/native/threads.h"

// The module's functions. `roundel/_native.pyi` documents them.
namespace roundel::python {

/// Keeps alive what the runtime reads or writes, until the operation is done or a stream waits for
/// it.
struct PendingOp {
  Ref framework;
  /// The inputs, followed by the caller's outputs if the operation is not in place. Holding their
  /// tuples instead would trigger Python's garbage collector.
  boost::container::small_vector<Ref, 2> tensors;
  /// The tensors' storage, which a program can detach by assigning to `tensor.data`.
  boost::container::small_vector<Ref, 2> memory;
  std::size_t input_count = 0;
  bool in_place = false;
  /// The sender, for a receive from any rank.
  std::unique_ptr<std::int32_t> source;
  /// The outputs of an allgather or alltoall in host memory.
  std::vector<Block> blocks;
  std::vector<std::int64_t> received_splits;
  /// The callable that makes the result of `wait` from the outputs. None selects the first output,
  /// and null selects the whole tuple.
  Ref make_result;

  std::optional<std::int32_t> gpu;
  Framework::Stream stream;
  /// The outputs of an allgather or alltoall on a GPU.
  std::vector<Ref> gpu_outputs;
  /// The exception that the framework raised while allocating one of `gpu_outputs`.
  Ref allocation_error;
};

using PendingOps = std::unordered_map<roundel_handle, PendingOp>;

Ref make_fast_path_type();
Ref make_gradient_type();
Ref make_hook_type();
Ref make_hook_state_type();

/// The module's state, guarded by the GIL.
struct Module {
  Ref buffer_type = Block::make_type();
  Ref fast_path_type = make_fast_path_type();
  Ref gradient_type = make_gradient_type();
  Ref hook_type = make_hook_type();
  Ref hook_state_type = make_hook_state_type();
  /// Kept in C++, because in Python a KeyboardInterrupt could arrive between a submission and the
  /// statement that keeps its tensors alive.
  PendingOps pending_ops;
  /// Nodes for reuse, because a burst of operations needs more of them than `malloc` caches.
  std::vector<PendingOps::node_type> free_nodes;
  /// The handles that a thread has removed from `pending_ops` and is waiting for.
  std::vector<roundel_handle> awaited;
  /// Handles up to this one are from before a shutdown.
  roundel_handle last_stale = 0;
  roundel_handle last_submitted = 0;
  unsigned long main_thread = 0;
  ThreadDescriber threads;
};

using Function = Ref(Module&, Arguments);

// job.cc
Function version, mpi_built, nccl_built, init, shutdown, is_initialized, info, abort, reset, join;
Function check_job, group_create, group_destroy, group_extend_deadline;
Function add_process_set, remove_process_set, switch_timeline, report, machine_id, reserve_port;
// collectives.cc
Function framework, address, run, submit, wait, wait_on_stream, poll;
// fast_path.cc
Function fast_path;
// reducer.cc
Function reducer_create, reducer_reset, reducer_add, reducer_remove, reducer_ready, reducer_agree;
Function reducer_keep_memory, reducer_finish, reducer_cancel, reducer_end_step;
Function reducer_locate, assign_buckets;
// gradient_state.cc
Function gradients_end_window, gradients_begin_send, gradients_end_send, gradients_modified;
Function gradients_consume, gradients_reset, gradients_detach_hooks, are_identical;
// hooks.cc
Function hooks_make, hooks_count_arrived;
// guard.cc
Function guard_create, guard_steps, guard_select, guard_check;
// store.cc
Function store_set, store_get, store_delete, store_add, store_compare_set;

}  // namespace roundel::python
