#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "net/control_loop.h"
#include "runtime/descriptor_pool.h"
#include "runtime/executor.h"
#include "runtime/groups.h"
#include "runtime/handles.h"
#include "runtime/init/job.h"
#include "runtime/inspection/blocked_threads.h"
#include "runtime/inspection/inspector.h"
#include "runtime/negotiation/negotiator.h"
#include "runtime/negotiation/voter.h"
#include "runtime/negotiation/wait_monitor.h"
#include "runtime/plan.h"
#include "runtime/store/store.h"

namespace roundel {

/// One rank's runtime, from init to shutdown. It connects the controller, which decides what runs,
/// to the collectives and transports, which run it. Thread-safe.
class Engine : NonMovable {
 public:
  Engine(Job job, OperationId first_id, const InitOptions& options);
  ~Engine();

  [[nodiscard]] const Placement& placement() const { return placement_; }
  [[nodiscard]] const Job& job() const { return job_; }
  DescriptorPool& descriptor_pool() { return descriptor_pool_; }
  CudaBackend& cuda() { return cuda_; }
  Store& store() { return store_; }
  profiling::Recorder& recorder() { return recorder_; }
  SharedSet find_set(std::int32_t public_id);

  /// The task must have passed `check_operation`. `released` means that nobody will wait for it.
  /// If its stream is being captured, this blocks until it has added a plan to the graph.
  OperationId submit(Task&& task, bool released);
  /// Submits and waits. Returns `Finish::value`.
  std::int32_t run(Task&& task, Timeout timeout);
  /// Waits until the operation is done, releases its id, and throws its error if it failed.
  void wait(OperationId id, Timeout timeout);
  /// Like `wait`, but returns once the operation is queued on the GPU, and makes `stream` wait for
  /// it.
  void wait_on_stream(OperationId id, void* stream, Timeout timeout);
  bool poll(OperationId id);
  void release(OperationId id);

  /// Blocks until all members have created the plan. `gpu` is the ordinal for CUDA tensors.
  Plan create_plan(SharedSet set, Descriptor descriptor, int gpu, Timeout timeout);
  /// Enqueues a CUDA plan on the work's stream, or runs a CPU plan to its end. The work's tensors
  /// must have the plan's types. With an `id`, that operation is done once the GPU has finished.
  void launch(const Plan& plan, Work& work, std::optional<OperationId> id = std::nullopt);
  Epoch epoch();
  /// Throws the error that a collective would now fail with, if there is one.
  void check_accepts_requests();

  /// All ranks must call these two. `add_set` returns the new set's public id.
  std::int32_t add_set(std::vector<Rank> ranks);
  void remove_set(std::int32_t public_id);

  /// Only the members call this. Returns the new group's public id.
  std::int32_t add_group(std::vector<Rank> ranks, std::string_view name, Timeout timeout);
  /// These two do not wait for other ranks.
  void remove_group(std::int32_t public_id);
  void extend_deadline(std::int32_t public_id, Timeout deadline);

  /// Returns the rank that joined last.
  Rank join(std::int32_t public_id, Timeout timeout);

  void abort(std::string_view reason);
  /// Returns whether there was an abort to undo.
  bool reset(Timeout timeout);

  /// If the error blames another rank, tells the launcher. Only the first such error is reported.
  void report_to_launcher(const Error& error);

  /// Throws if called from a callback of an operation, where waiting would deadlock.
  void check_may_wait() const;

  struct ShutdownResult {
    OperationId next_id;
    /// Whether the job ended in a fault, so that some rank may be dead.
    bool halted;
  };
  /// Fails the operations that are not agreed yet, finishes the others, and stops the threads.
  ShutdownResult shutdown(ShutdownMode mode);

  /// On rank 0: the first half of a shutdown with `ShutdownMode::retire`. Afterwards the engine
  /// uses no tensor and no callback of the program, and only serves the other ranks. Call
  /// `shutdown` once `await_others` returns true. Returns `ShutdownResult::next_id`.
  OperationId retire();
  /// Waits up to `kWaitPeriod` for the other ranks to leave. Returns whether they have.
  bool await_others() { return negotiator_.await_finished(); }
  /// After `retire`: makes the other ranks leave.
  void end_job() { negotiator_.end_job(); }

  /// See `ControlLoop::close_after_fork`.
  void close_after_fork() noexcept { control_loop_.close_after_fork(); }

 private:
  struct StartOptions {
    bool will_wait = false;
    bool may_vote = true;
    /// See `Request::age`.
    Duration age{};
  };

  WaitMonitor monitor_for(const Task& task, Timeout timeout);
  /// Whether a blocking call may be voted on.
  bool may_vote_on_call(const Descriptor& descriptor, Timeout timeout);
  /// Tries to agree on a blocking call by a vote, and to run it. Returns false if the task must be
  /// submitted instead.
  bool run_by_vote(Task& task, WaitMonitor& monitor);
  void start(const std::shared_ptr<Operation>& operation, const StartOptions& options);

  SetId find_group(std::int32_t public_id);
  /// Puts a call on a group behind the earlier ones, which may block. Returns true if it has been
  /// launched as a plan, and false if it must be negotiated.
  bool start_in_group(const std::shared_ptr<Operation>& operation);
  /// Returns a plan if a CUDA call repeats one that has succeeded. Blocks if the plan is new.
  std::optional<Plan> find_plan_for(const std::shared_ptr<Operation>& operation);
  /// `call` is the descriptor as the caller gave it.
  void note_negotiated(const std::shared_ptr<Operation>& operation, const SharedDescriptor& call);
  /// Waits for one of the operation's flags, but leaves its handle and its error to its caller.
  void await_earlier(Operation& operation, const std::atomic<bool>& goal);

  bool is_captured(const Work& work);
  /// Adds an operation to the CUDA graph that its stream is capturing, and completes it.
  void capture(const std::shared_ptr<Operation>& operation);
  /// Waits for the GPU to finish the plans, and has the coordinator check that they matched.
  void verify_plans(Timeout timeout);
  /// Does the executor's work until `goal` is set, which operation `id` does.
  void work_until(const std::atomic<bool>& goal, OperationId id, WaitMonitor& monitor);
  /// With a `stream`, returns as soon as the operation is queued on the GPU.
  void await(Operation& operation, WaitMonitor monitor, std::optional<void*> stream = std::nullopt);
  /// Runs an operation that moves no data. Returns `Finish::value`.
  std::int32_t run_control_operation(Descriptor descriptor, SharedSet set, Timeout timeout);
  /// Halts the job after a CUDA or NCCL error, or aborts it after an NCCL timeout.
  void handle_gpu_failure(const Error& error);
  void halt(std::string_view what_this_rank_did);
  void halt_after(const Error& error);
  RankState describe_operations();

  Job job_;
  Placement placement_;
  InterruptCheck interrupted_;
  std::atomic<bool> has_reported_failure_ = false;

  DescriptorPool descriptor_pool_;
  profiling::OperationLog log_;
  profiling::Recorder recorder_;
  CudaBackend cuda_;
  Handles handles_;
  Groups groups_;
  BlockedThreads blocked_threads_;
  std::mutex capture_mutex_;
  /// The plans that `capture` has created, for later captures of the same operations.
  std::vector<Plan> captured_plans_;
  net::ControlLoop control_loop_;
  Store store_;
  Executor executor_;
  Negotiator negotiator_;
  Voter voter_;
  Inspector inspector_;
};

}  // namespace roundel
