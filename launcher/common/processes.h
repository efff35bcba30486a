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

// Starting and ending processes. The launcher has one thread, so anything is safe after a fork.
namespace roundel::launcher {

struct Pipe {
  File read_end;
  File write_end;

  static Pipe open();
};

/// What a pipe holds now, and no more, however fast it is written to. Closes it at its end.
std::string drain(net::WatchedFile& pipe);

struct Launch {
  /// Its first word is looked up in the PATH of `environment`.
  std::vector<std::string> command;
  Environment::Values environment;
  /// For each descriptor of the child, ours. A standard stream that is left out is /dev/null.
  std::map<int, int> files;
  /// Empty for all.
  std::vector<int> processors;
  /// What it gets if this process dies.
  int death_signal = SIGKILL;
};

/// Starts a process that leads a new group, and returns its id. Throws if it cannot be run.
pid_t spawn(const Launch& launch);
/// Runs `body` in a copy of this process, which has its own session. Of the files that this process
/// has opened, it only has `kept`.
pid_t fork_session(int kept, const std::function<int()>& body);

/// Throws what `spawn` would if there is no such program.
void check_program(const std::string& program, const Environment& environment);
/// The path of this one.
std::string own_program();

/// Makes this process the parent of any descendant whose own parent dies, so that none escapes.
void adopt_orphans();
/// Reaps the children that have ended, up to the first that someone else `will_reap`.
void reap_strays(const std::function<bool(pid_t)>& will_reap);
/// Kills a process group, if a child of this process is in it. Otherwise its id may be another's.
void kill_group(pid_t group);
/// Kills and reaps all children of this process, and all that it adopts as a result.
void end_descendants();

/// "exited with status 3", "was killed by SIGSEGV"
std::string describe_exit(int wait_status);
std::string signal_name(int signal);

/// Whether it asks for the job to end. Under nohup, SIGHUP does not.
bool is_ending(int signal);

/// Turns signals into something to poll for.
class Signals {
 public:
  Signals(net::EventLoop& loop, std::initializer_list<int> signals);

  std::optional<int> take();

 private:
  net::WatchedFile file_;
};

}  // namespace roundel::launcher
