#pragma once

#include <memory>
#include <optional>
#include <string>

#include "net/bootstrap/bootstrap.h"
#include "ops/transport/mpi/library.h"
#include "runtime/init/job.h"

namespace roundel {

/// Loads and initializes MPI during one init, on the thread that calls init.
class MpiStart {
 public:
  /// Loads the plugin if Open MPI started this process. `library` outlives each init.
  MpiStart(const Environment& environment, net::LaunchInfo launch_info, const Settings& settings,
           mpi::Library*& library);

  /// For a launcher that gives no rendezvous: rank 0 opens a port, and MPI broadcasts its address.
  void set_up_rendezvous(net::RendezvousOptions& rendezvous);
  /// Initializes MPI if all ranks can, even if MPI will carry no data, because programs expect it.
  void start(net::Bootstrap& bootstrap);

  // The following are valid after `start`.
  /// Whether MPI allows several threads, if it is in use.
  [[nodiscard]] std::optional<bool> is_multithreaded() const;
  /// Why MPI cannot carry the job's data, or empty if it can. It is the same on all ranks.
  [[nodiscard]] const std::string& unavailable_reason() const { return unavailable_reason_; }
  std::unique_ptr<Transport> open_transport(net::Bootstrap& bootstrap, const Job& job);

 private:
  [[nodiscard]] WaitCallback with_deadline(const WaitCallback& on_wait) const;
  /// Returns whether MPI's rank for this process matches the launcher's.
  bool initialize(const WaitCallback& on_wait);
  void agree_on_availability(net::Bootstrap& bootstrap);

  net::LaunchInfo launch_info_;
  Timeout timeout_;
  mpi::Library*& library_;
  std::optional<mpi::Plugin::World> world_;
  std::string unavailable_reason_;
};

/// Finalizes MPI if Roundel initialized it. That waits for every rank, so after `timeout` this
/// prints a warning and throws.
void finalize_mpi(mpi::Library& library, Timeout timeout);

}  // namespace roundel
