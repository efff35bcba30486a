#pragma once

#include <atomic>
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
  void shutdown(ShutdownMode mode);

  /// Null if there is none. In the child of a fork, it is only good for what never changes.
  std::shared_ptr<Engine> find_engine();
  /// Throws unless there is one that this process can use.
  std::shared_ptr<Engine> engine();

 private:
  class Transition;

  Process();
  void at_exit(int status) noexcept;
  void after_fork_in_child() noexcept;

  /// Held for the whole of an init or a shutdown.
  std::recursive_mutex transition_mutex_;
  std::atomic<bool> in_transition_ = false;
  ProcessState process_state_;
  /// After a fault some rank may be dead, and MPI_Finalize would wait for it for ever.
  bool may_stop_mpi_ = true;
  /// Long, since under mpirun a rank that leaves first gets those killed that are still working.
  Timeout time_to_stop_mpi_ = Settings().stall_deadline;

  std::mutex engine_mutex_;
  std::shared_ptr<Engine> engine_;
  /// Whether this is a fork of a process that was in a job.
  bool is_fork_ = false;
};

}  // namespace roundel
