#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/environment.h"
#include "net/event_loop.h"

// Starts and ends processes. The launcher has one thread, so any call is safe after a fork.
namespace roundel::launcher {

struct Pipe {
  File read_end;
  File write_end;

  static Pipe open();
};

/// Reads only the bytes already in the pipe, so a fast writer cannot stall the caller. Closes the
/// pipe at the end of the stream.
std::string drain(net::WatchedFile& pipe);

struct ProcessSpec {
  /// The program is looked up in the PATH of `environment`.
  std::vector<std::string> command;
  Environment::Values environment;
  /// Maps the child's descriptors to the parent's. A standard stream that is left out is /dev/null.
  std::map<int, int> files;
  /// The CPU affinity, or empty to inherit it.
  std::vector<int> processors;
  /// The signal that the child gets if its parent dies.
  int death_signal = SIGKILL;
};

/// Starts a process that leads a new group, and returns its id. Throws if it cannot be run.
pid_t spawn(const ProcessSpec& process);
/// Runs `command` in place of this program, with its environment. Throws if it cannot be run.
[[noreturn]] void replace_process(std::vector<std::string> command);
/// Forks, and runs `body` in a new session. Closes every descriptor that this process opened,
/// except `kept`, so `body` must make its own event loop.
pid_t fork_session(int kept, const std::function<int()>& body);

/// If there is no such program, throws the error that `spawn` would.
void check_program(const std::string& program, const Environment& environment);
/// Runs a quick command, and returns what it prints within ten seconds. Throws if it cannot be run.
std::string output_of(std::vector<std::string> command, Environment::Values environment);
/// The path of the running executable.
std::string own_program();

/// Makes this process the parent of any descendant whose own parent dies, so that none escapes.
void become_subreaper();
/// Reaps exited children, and stops at the first one for which `will_reap` is true.
void reap_orphans(const std::function<bool(pid_t)>& will_reap);
/// Kills a group only if a child of this process is in it, since the id may have been reused.
void kill_group(pid_t group);
/// Kills and reaps all children, and then the orphans that this process inherits from them. Spares
/// the master of a shared ssh connection, which other jobs may use and which ends by itself.
void kill_descendants();

/// "exited with status 3", "was killed by SIGSEGV"
std::string describe_exit(int wait_status);
std::string signal_name(int signal);

/// Whether the signal should end the job. Under nohup, SIGHUP does not.
bool is_termination_signal(int signal);

/// Blocks the given signals and queues them. A pending signal wakes the event loop.
class Signals {
 public:
  Signals(net::EventLoop& loop, std::initializer_list<int> signals);

  std::optional<int> take();

 private:
  net::WatchedFile file_;
};

}  // namespace roundel::launcher
