#pragma once

#include <sys/types.h>

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "base/non_movable.h"
#include "launcher/common/protocol.h"
#include "net/authentication.h"

namespace roundel::launcher {

/// Sets the version of the Open MPI in `environment`'s PATH, or else the obstacle.
void look_for_mpi(const Environment& environment, Ready& ready);

/// Open MPI's runtime on one host: mpirun on the first, and its daemon on the others.
///
/// MPI only connects processes that mpirun has started, yet mpirun would end a job on its own
/// terms, lose its first cause, and pass words through a shell. So it starts only stand-ins
/// (stand_ins.h). Each hands its environment to the agent, whose rank is then taken for it by MPI.
/// For its remote shell, mpirun gets a stand-in too, so its daemons are children of the agents and
/// need no second login.
class Mpirun : NonMovable {
 public:
  Mpirun(net::EventLoop& loop, const JobSpec& spec, const Start& start);
  /// Lets Open MPI clean up after itself, briefly.
  ~Mpirun();

  void start_daemon(std::string shell_command);

  /// Returns what there is to report.
  std::vector<Event> advance();
  /// Once, when all of the host's ranks have theirs.
  std::optional<std::vector<Seat>> take_seats();
  void note_exit(pid_t pid, int wait_status);

 private:
  void start(std::vector<std::string> command, std::string name);
  [[nodiscard]] Seat without_our_own(Seat seat) const;
  bool await_exit(Duration most);

  net::EventLoop& loop_;
  Environment::Values environment_;
  /// What the ranks need of that beside the brief's.
  Environment::Values route_variables_;
  /// One for each rank, and last, on the first host, the remote shell's.
  std::list<net::Acceptor> doors_;
  std::vector<Seat> seats_;
  /// A stand-in exits when its connection closes.
  std::vector<net::Connection> seated_;
  bool has_handed_over_ = false;

  std::string name_;
  pid_t pid_ = 0;
  net::WatchedFile output_;
  std::string fate_;
};

}  // namespace roundel::launcher
