#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <mutex>

#include "runtime/engine.h"

namespace roundel {

/// The library's only global state: this process's engine, if it has one. Thread-safe.
class Process : NonMovable {
 public:
  /// Never destroyed, since other threads may still be calling while the process exits.
  static Process& instance();

  void init(const InitOptions& options);
  /// Returns once the engine has stopped.
  void shutdown(ShutdownMode mode);
  /// Like `shutdown`, but rank 0's engine serves the other ranks in the background until they have
  /// left. Whether they may go on depends on the exit status, which is not known yet.
  void leave();

  /// Returns null if there is no engine. A forked child may only read its constant data, such as
  /// the rank.
  std::shared_ptr<Engine> find_engine();
  /// Throws if there is no engine, or if this process is a forked child.
  std::shared_ptr<Engine> engine();

 private:
  class Transition;

  Process();
  void stop(Engine& engine, ShutdownMode mode);
  void retire(std::shared_ptr<Engine> engine);
  /// Waits for a retired engine to stop, and makes the other ranks leave after `patience`.
  void await_retired(Timeout patience, const InterruptCheck& interrupted = {});
  void at_exit(int status) noexcept;
  void after_fork_in_child() noexcept;

  /// Held for the whole of an init or a shutdown.
  std::recursive_mutex transition_mutex_;
  std::atomic<bool> in_transition_ = false;
  ProcessState process_state_;
  /// False after a fault, because MPI_Finalize would wait for a dead rank forever.
  std::atomic<bool> may_stop_mpi_ = true;
  /// Generous, because mpirun kills the ranks that are still working once one exits without
  /// finalizing.
  Timeout time_to_stop_mpi_ = Settings().stall_deadline;
  /// How long the next init lets the other ranks go on in the previous job.
  Timeout start_timeout_;

  std::mutex engine_mutex_;
  std::shared_ptr<Engine> engine_;
  /// A thread owns the retired engine, and has destroyed it once `retirement_` is ready.
  std::weak_ptr<Engine> retired_;
  std::future<void> retirement_;
  /// Makes that thread stop without waiting for the other ranks.
  std::atomic<bool> is_retired_job_over_ = false;
  /// Whether this is a fork of a process that was in a job.
  bool is_fork_ = false;
};

}  // namespace roundel
