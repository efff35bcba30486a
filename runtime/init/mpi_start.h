#pragma once

#include <memory>
#include <optional>
#include <string>

#include "net/bootstrap/bootstrap.h"
#include "ops/transport/mpi/library.h"
#include "runtime/init/job.h"

namespace roundel {

/// MPI's part in one init.
class MpiStart {
 public:
  /// Loads the plugin if Open MPI has started this process. `library` lasts from init to init.
  MpiStart(const Environment& environment, net::LaunchInfo launch_info, Timeout timeout,
           mpi::Library*& library);

  /// Where the launcher has not said where to meet: rank 0 opens a port, and MPI tells the others.
  void arrange_meeting(net::Attendance& attendance, const Settings& settings);
  /// Initialises MPI if all ranks can, even if it is to carry no data, since programs expect it.
  void start(net::Bootstrap& bootstrap);

  // These are for after `start`.
  /// Whether MPI allows several threads, if it is in use.
  [[nodiscard]] std::optional<bool> is_multithreaded() const;
  /// Why MPI cannot carry the job's data; empty if it can. All ranks find the same.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  std::unique_ptr<Transport> open_transport(net::Bootstrap& bootstrap, const Job& job);

 private:
  [[nodiscard]] WaitCallback with_deadline(const WaitCallback& on_wait) const;
  /// Returns whether MPI knows this rank by the launcher's number.
  bool start_here(const WaitCallback& on_wait);
  void pool_obstacles(net::Bootstrap& bootstrap);

  net::LaunchInfo launch_info_;
  Timeout timeout_;
  mpi::Library*& library_;
  std::optional<mpi::Plugin::World> world_;
  std::string obstacle_;
};

/// Finalizes MPI if Roundel initialized it. That waits for every rank, so after `timeout` this
/// prints a warning and throws.
void finalize_mpi(mpi::Library& library, Timeout timeout);

}  // namespace roundel
