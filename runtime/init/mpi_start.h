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
  MpiStart(const Environment& environment, net::Invitation invitation, Timeout timeout,
           mpi::Library*& library);

  /// Where the launcher has not said where to meet: rank 0 opens a port, and MPI tells the others.
  void arrange_meeting(net::Attendance& attendance, const Settings& settings);
  /// Initialises MPI if all ranks can, even if it is to carry no data, since programs expect it.
  void start(net::Meeting& meeting);

  // These are for after `start`.
  /// Whether MPI allows several threads, if it is in use.
  [[nodiscard]] std::optional<bool> is_multithreaded() const;
  /// Why MPI cannot carry the job's data; empty if it can. All ranks find the same.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  std::unique_ptr<Plane> open_plane(net::Meeting& meeting, const Job& job);

 private:
  [[nodiscard]] Pulse with_deadline(const Pulse& pulse) const;
  /// Returns whether MPI knows this rank by the launcher's number.
  bool start_here(const Pulse& pulse);
  void pool_obstacles(net::Meeting& meeting);

  net::Invitation invitation_;
  Timeout timeout_;
  mpi::Library*& library_;
  std::optional<mpi::Plugin::World> world_;
  std::string obstacle_;
};

}  // namespace roundel
