#pragma once

#include <sys/types.h>

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "base/non_movable.h"
#include "launcher/agent/interfaces.h"
#include "launcher/agent/mpi_folders.h"
#include "launcher/common/protocol.h"
#include "net/authentication.h"

namespace roundel::launcher {

/// Sets `info.mpi_version` from the mpirun in the PATH of `environment`, or else `info.mpi_error`.
void detect_mpi(const Environment& environment, HostInfo& info);

/// Runs Open MPI's runtime on one host: mpirun on the first host, and its daemon on the others.
///
/// MPI connects only processes that mpirun started. But mpirun would end the job by its own rules,
/// hide the root cause, and pass arguments through a shell. So mpirun starts only placeholders
/// (mpi_placeholders.h). Each sends its environment to the agent, which starts the real rank with
/// it, and MPI takes that rank for the placeholder. Another placeholder replaces mpirun's ssh, so
/// the daemons are children of the agents and need no second login.
class Mpirun : NonMovable {
 public:
  Mpirun(net::EventLoop& loop, const JobSpec& spec, const Start& start);
  /// Gives Open MPI up to two seconds to exit, and removes its files.
  ~Mpirun();

  void start_daemon(std::string shell_command);

  /// Returns the events to send to the launcher.
  std::vector<Event> advance();
  /// Returns the slots once, when the placeholders of all local ranks have connected.
  std::optional<std::vector<MpiSlot>> take_slots();
  void record_exit(pid_t pid, int wait_status);

 private:
  void create_folders();
  void start(std::vector<std::string> command, std::string name);
  [[nodiscard]] MpiSlot added_by_mpirun(MpiSlot slot) const;
  bool await_exit(Duration limit);

  net::EventLoop& loop_;
  Environment::Values environment_;
  MpiInterfaces interfaces_;
  MpiFolders folders_;
  /// Parameters for the ranks, which hold unless the user has set them.
  Environment::Values rank_defaults_;
  /// One for each local rank, and on the first host a last one for the ssh placeholder.
  std::list<net::Acceptor> acceptors_;
  std::vector<MpiSlot> slots_;
  /// A placeholder exits when its connection closes.
  std::vector<net::Connection> placeholders_;
  bool are_slots_taken_ = false;

  std::string name_;
  pid_t pid_ = 0;
  net::WatchedFile output_;
  std::string exit_description_;
};

}  // namespace roundel::launcher
