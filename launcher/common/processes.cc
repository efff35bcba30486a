#include "launcher/common/processes.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "base/error.h"

namespace roundel::launcher {
namespace {

/// Higher than any descriptor that a child is given.
constexpr int kFirstUnusedDescriptor = 16;
constexpr Duration kOutputTimeout = std::chrono::seconds(10);

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

void install_descriptors(std::map<int, int> files) {
  File null_device = File::checked(::open("/dev/null", O_RDWR | O_CLOEXEC), "open /dev/null");
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    files.emplace(stream, null_device.get());
  }
  // Move the sources out of the way first, because a source may be another entry's target.
  const int first_free = files.rbegin()->first + 1;
  for (auto& [target, source] : files) source = ::fcntl(source, F_DUPFD_CLOEXEC, first_free);
  null_device = {};
  for (const auto& [target, source] : files) ::dup2(source, target);
}

void set_affinity(const std::vector<int>& processors) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int processor : processors) CPU_SET(static_cast<std::size_t>(processor), &set);
  if (!processors.empty()) ::sched_setaffinity(0, sizeof(set), &set);
}

Error cannot_run(const std::string& program) {
  return errno_error(concat("run \"", program, "\""));
}

[[noreturn]] void exec_child(pid_t parent, ProcessSpec process) {
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, process.death_signal);
  if (::getppid() != parent) ::_exit(1);

  sigset_t none;
  sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
  // A shell starts background jobs with SIGINT ignored, and the ranks would never see Ctrl-C.
  for (const int signal : {SIGPIPE, SIGINT, SIGQUIT}) (void)std::signal(signal, SIG_DFL);

  install_descriptors(process.files);
  set_affinity(process.processors);
  std::vector<std::string> variables;
  for (const auto& [name, value] : process.environment) {
    variables.push_back(concat(name, "=", value));
  }
  std::vector<char*> pointers = pointers_to(variables);
  environ = pointers.data();
  ::execvp(process.command.front().c_str(), pointers_to(process.command).data());
  throw cannot_run(process.command.front());
}

std::vector<pid_t> children() {
  std::vector<pid_t> found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    std::string status;
    std::getline(std::ifstream(entry.path() / "stat"), status, '\0');
    // "pid (name) state parent ...", where the name may hold anything.
    const std::size_t name_end = status.rfind(')');
    if (name_end == std::string::npos) continue;
    std::istringstream rest(status.substr(name_end + 1));
    char state = 0;
    pid_t parent = 0;
    if (rest >> state >> parent && parent == ::getpid()) found.push_back(std::stoi(status));
  }
  return found;
}

/// With ControlPersist, ssh leaves a process in the background, and titles it "ssh: PATH [mux]".
bool is_ssh_master(pid_t pid) {
  std::string title;
  std::getline(std::ifstream(concat("/proc/", pid, "/cmdline")), title, '\0');
  return title.starts_with("ssh: ") && trimmed(title).ends_with("mux]");
}

}  // namespace

Pipe Pipe::open() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw errno_error("open a pipe");
  return {.read_end = File(ends[0]), .write_end = File(ends[1])};
}

std::string drain(net::WatchedFile& pipe) {
  int waiting = 0;
  if (!pipe || ::ioctl(pipe.get(), FIONREAD, &waiting) != 0) return "";
  std::string bytes(static_cast<std::size_t>(std::max(waiting, 1)), '\0');
  const ssize_t size = ::read(pipe.get(), bytes.data(), bytes.size());
  if (size == 0) pipe = {};
  pipe.watch_readable();
  bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
  return bytes;
}

pid_t spawn(const ProcessSpec& process) {
  Pipe failure = Pipe::open();
  const pid_t parent = ::getpid();
  const pid_t pid = ::fork();
  if (pid < 0) throw errno_error("start a process");
  if (pid == 0) {
    const int report = ::fcntl(failure.write_end.get(), F_DUPFD_CLOEXEC, kFirstUnusedDescriptor);
    try {
      exec_child(parent, process);
    } catch (...) {
      write_all(report, current_error().what());
      ::_exit(1);
    }
  }

  // A successful exec closes the pipe without writing to it.
  failure.write_end = {};
  std::array<char, PIPE_BUF + 1> cause{};
  if (::read(failure.read_end.get(), cause.data(), PIPE_BUF) > 0) {
    throw Error(ErrorCode::system, cause.data());
  }
  return pid;
}

pid_t fork_session(int kept, const std::function<int()>& body) {
  const pid_t pid = ::fork();
  if (pid < 0) throw errno_error("start a process");
  if (pid > 0) return pid;
  // Ranks then get the terminal's signals only through the launcher, and can still read from it.
  ::setsid();
  std::vector<int> open;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    open.push_back(std::stoi(entry.path().filename()));
  }
  // Descriptors that the launcher inherited lack FD_CLOEXEC, and stay open for the ranks.
  for (const int file : open) {
    if (file != kept && ::fcntl(file, F_GETFD) == FD_CLOEXEC) ::close(file);
  }
  try {
    ::_exit(body());
  } catch (...) {
    write_all(STDERR_FILENO, concat("roundelrun: ", current_error().what(), "\n"));
    ::_exit(1);
  }
}

void check_program(const std::string& program, const Environment& environment) {
  std::vector<std::string> paths{program};
  if (program.find('/') == std::string::npos) {
    const std::string folders =
        environment.find("PATH").value_or(Variable{"", "/bin:/usr/bin"}).value;
    // An empty entry stands for the current folder.
    paths = split(replaced(":" + folders + ":", "::", ":.:"), ':');
    for (std::string& path : paths) path += "/" + program;
  }
  const auto is_runnable = [](const std::string& path) {
    return ::access(path.c_str(), X_OK) == 0;
  };
  if (std::ranges::any_of(paths, is_runnable)) return;
  if (paths.size() > 1 && program.find('=') != std::string::npos) {
    throw invalid_argument("no shell runs the command, so set a variable with -x ", program);
  }
  if (paths.size() > 1) errno = ENOENT;
  throw cannot_run(program);
}

void replace_process(std::vector<std::string> command) {
  ::execvp(command.front().c_str(), pointers_to(command).data());
  throw cannot_run(command.front());
}

std::string output_of(std::vector<std::string> command, Environment::Values environment) {
  Pipe pipe = Pipe::open();
  const pid_t pid = spawn({.command = std::move(command),
                           .environment = std::move(environment),
                           .files = {{STDOUT_FILENO, pipe.write_end.get()}}});
  pipe.write_end = {};
  std::string text;
  net::EventLoop loop;
  net::WatchedFile output(loop, std::move(pipe.read_end));
  for (net::Waiter waiter(loop, kOutputTimeout); output && waiter.wait();) text += drain(output);
  ::kill(pid, SIGKILL);
  ::waitpid(pid, nullptr, 0);
  return text;
}

std::string own_program() {
  return std::filesystem::read_symlink("/proc/self/exe");
}

void become_subreaper() {
  // If SIGCHLD were ignored, the kernel would reap children and could reuse their pids.
  (void)std::signal(SIGCHLD, SIG_DFL);
  if (::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) throw errno_error("become a subreaper");
}

void reap_orphans(const std::function<bool(pid_t)>& will_reap) {
  while (true) {
    siginfo_t ended{};
    if (::waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) != 0) return;
    if (ended.si_pid == 0 || will_reap(ended.si_pid)) return;
    ::waitpid(ended.si_pid, nullptr, 0);
  }
}

void kill_group(pid_t group) {
  siginfo_t unused{};
  if (::waitid(P_PGID, static_cast<id_t>(group), &unused, WEXITED | WNOHANG | WNOWAIT) == 0) {
    ::kill(-group, SIGKILL);
  }
}

void kill_descendants() {
  // Only direct children are killed: their pids cannot be reused until this process reaps them.
  while (::waitpid(-1, nullptr, WNOHANG) >= 0) {
    std::vector<pid_t> killed = children();
    std::erase_if(killed,
                  [](pid_t child) { return is_ssh_master(child) || ::kill(child, SIGKILL) != 0; });
    if (killed.empty()) return;
    for (const pid_t child : killed) ::waitpid(child, nullptr, 0);
  }
}

std::string describe_exit(int wait_status) {
  if (WIFEXITED(wait_status)) return concat("exited with status ", WEXITSTATUS(wait_status));
  return concat("was killed by ", signal_name(WTERMSIG(wait_status)));
}

std::string signal_name(int signal) {
  // glibc has `sigabbrev_np` only from 2.32.
  // clang-format off
  static const std::map<int, const char*> names{
      {SIGHUP, "HUP"}, {SIGINT, "INT"}, {SIGQUIT, "QUIT"}, {SIGILL, "ILL"},
      {SIGTRAP, "TRAP"}, {SIGABRT, "ABRT"}, {SIGBUS, "BUS"}, {SIGFPE, "FPE"},
      {SIGKILL, "KILL"}, {SIGUSR1, "USR1"}, {SIGSEGV, "SEGV"}, {SIGUSR2, "USR2"},
      {SIGPIPE, "PIPE"}, {SIGALRM, "ALRM"}, {SIGTERM, "TERM"}, {SIGCHLD, "CHLD"},
      {SIGCONT, "CONT"}, {SIGSTOP, "STOP"}, {SIGTSTP, "TSTP"}, {SIGTTIN, "TTIN"},
      {SIGTTOU, "TTOU"}, {SIGURG, "URG"}, {SIGXCPU, "XCPU"}, {SIGXFSZ, "XFSZ"},
      {SIGVTALRM, "VTALRM"}, {SIGPROF, "PROF"}, {SIGWINCH, "WINCH"}, {SIGPOLL, "POLL"},
      {SIGPWR, "PWR"}, {SIGSYS, "SYS"},
  };
  // clang-format on
  const auto found = names.find(signal);
  return found != names.end() ? concat("SIG", found->second) : concat("signal ", signal);
}

bool is_termination_signal(int signal) {
  if (signal != SIGHUP) return signal == SIGINT || signal == SIGTERM || signal == SIGQUIT;
  struct sigaction action{};
  return ::sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_IGN;
}

Signals::Signals(net::EventLoop& loop, std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
  file_ = {loop, File::checked(::signalfd(-1, &set, SFD_CLOEXEC), "watch for signals")};
}

std::optional<int> Signals::take() {
  file_.watch_readable();
  signalfd_siginfo info{};
  if (::read(file_.get(), &info, sizeof(info)) <= 0) return std::nullopt;
  return static_cast<int>(info.ssi_signo);
}

}  // namespace roundel::launcher
