#include "launcher/job/agent_pool.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "launcher/agent/agent.h"
#include "launcher/common/processes.h"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Duration kCleanupTimeout = 4s;
constexpr std::size_t kMaxSshErrorBytes = 2000;

/// The only text that a remote shell parses, because the job's command travels on standard input.
/// It looks for the agent at this program's path, and then in the host's PATH.
std::string remote_command() {
  return concat(R"(exec /bin/sh -c 'test -x "$0" && exec "$0" "$1"; exec roundelrun "$1"' ')",
                replaced(own_program(), "'", R"('\'')"), "' ", kAgentFlag);
}

/// Runs ssh with the script's arguments. By default ssh asks about a new host key, and nobody can
/// answer, so the script then has it accept the key. An option would also override the user's own
/// choice, which only `ssh -G` knows. That may be slow, so the launcher does not run it itself.
constexpr const char* kSshScript = R"(
  case $(ssh -G "$@" </dev/null 2>&1) in
    *"stricthostkeychecking ask"*) exec ssh -o StrictHostKeyChecking=accept-new "$@"
  esac
  exec ssh "$@")";

std::vector<std::string> ssh_command(const Host& host, const Options& options) {
  // Otherwise the shell's exit status would suggest that the host has no roundelrun.
  check_program("ssh", Environment::current());
  std::vector<std::string> command{"/bin/sh", "-c", kSshScript, "ssh", "-T"};
  // ssh must not prompt for a password. It may use a shared connection, but must not offer its own
  // to other jobs, because it is killed when this job ends.
  command.insert(command.end(), {"-o", "BatchMode=yes", "-o", "ControlMaster=no"});
  command.insert(command.end(), options.ssh_arguments.begin(), options.ssh_arguments.end());
  command.insert(command.end(), {"--", host.destination, remote_command()});
  return command;
}

File copy_of(const File& file) {
  return File::checked(::fcntl(file.get(), F_DUPFD_CLOEXEC, 0), "copy a socket");
}

}  // namespace

AgentPool::AgentPool(net::EventLoop& loop, const Options& options, const JobSpec& spec,
                     Timeout heartbeat_timeout)
    : loop_(loop),
      options_(options),
      spec_(encode<Request>(spec)),
      heartbeat_timeout_(heartbeat_timeout) {}

AgentPool::~AgentPool() {
  for (Agent& agent : agents_) {
    agent.channel.hang_up();
    // An agent that has not sent its greeting has started no process.
    agent.is_gone = agent.is_gone || agent.preamble;
  }
  const auto has_closed = [](Agent& agent) {
    agent.channel.input().watch_readable();
    std::array<char, 65'536> discarded{};
    const ssize_t size = ::read(agent.channel.input().get(), discarded.data(), discarded.size());
    return agent.is_gone || size == 0 || (size < 0 && errno != EAGAIN);
  };
  net::Waiter waiter(loop_, kCleanupTimeout);
  do {
    std::erase_if(agents_, has_closed);
  } while (!agents_.empty() && waiter.wait());
  kill_descendants();
  for (const MpiFolders& folders : mpi_folders_) folders.remove();
}

std::size_t AgentPool::add(const Host& host) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw errno_error("open a socket");
  }
  File ours(ends[0]);
  File theirs(ends[1]);
  Pipe errors;
  pid_t pid = 0;
  if (host.is_local) {
    pid = fork_session(theirs.get(), [&] {
      File events = copy_of(theirs);
      return run_agent(std::move(theirs), std::move(events), /*is_local=*/true);
    });
  } else {
    errors = Pipe::open();
    pid = spawn({.command = ssh_command(host, options_),
                 .environment = Environment::current().values(),
                 .files = {{STDIN_FILENO, theirs.get()},
                           {STDOUT_FILENO, theirs.get()},
                           {STDERR_FILENO, errors.write_end.get()}}});
  }
  File output = copy_of(ours);
  agents_.push_back({.is_local = host.is_local,
                     .channel = Channel(loop_, std::move(ours), std::move(output)),
                     .pid = pid,
                     .ssh_errors = {loop_, std::move(errors.read_end)}});
  return agents_.size() - 1;
}

void AgentPool::send(std::size_t agent, const Request& request) {
  if (!agents_[agent].is_gone) agents_[agent].channel.send(encode(request));
}

void AgentPool::send_all(const Request& request) {
  for (std::size_t agent = 0; agent < agents_.size(); ++agent) send(agent, request);
}

void AgentPool::remove(std::size_t agent) {
  Agent& removed = agents_[agent];
  if (std::exchange(removed.is_gone, true)) return;
  removed.channel.close();
  removed.ssh_errors = {};
  // Over a cut link, ssh would linger for hours. The agent sees its input close either way.
  if (!removed.is_local) kill_group(removed.pid);
}

bool AgentPool::owns(pid_t pid) const {
  return std::ranges::any_of(agents_, [=](auto& each) { return !each.is_gone && each.pid == pid; });
}

std::string AgentPool::ssh_error_suffix(std::size_t agent) const {
  std::vector<std::string> lines = split(agents_[agent].ssh_error_tail, '\n');
  std::erase_if(lines, [](auto& line) { return line.starts_with("Warning: Permanently added"); });
  return lines.empty() ? "" : concat("; ssh said: ", join(lines, " "));
}

std::vector<AgentEvent> AgentPool::take() {
  const bool is_heartbeat_due = clock_.elapsed() >= next_heartbeat_;
  if (is_heartbeat_due) next_heartbeat_ = clock_.elapsed() + kHeartbeatPeriod;
  std::vector<AgentEvent> events;
  for (std::size_t index = 0; index < agents_.size(); ++index) {
    Agent& agent = agents_[index];
    if (agent.is_gone) continue;
    if (is_heartbeat_due && !agent.is_local && !agent.preamble) send(index, Heartbeat{});
    try {
      receive(index, events);
    } catch (const Error& error) {
      remove(index);
      events.push_back({index, AgentError{error.what()}});
    }
  }
  return events;
}

/// Reads one byte at a time, because the bytes after the greeting belong to the channel.
void AgentPool::receive_greeting(Agent& agent, std::string& preamble) {
  for (char letter = 0; ::read(agent.channel.input().get(), &letter, 1) == 1; preamble += letter) {
    const std::size_t start = letter == '\n' ? preamble.rfind(kGreeting) : std::string::npos;
    if (start == std::string::npos) continue;
    const std::string version = preamble.substr(start + kGreeting.size());
    if (version != ROUNDEL_VERSION) {
      throw invalid_argument("it has Roundel ", version, ", but the launcher is " ROUNDEL_VERSION);
    }
    agent.preamble.reset();
    agent.last_received = clock_.elapsed();
    return agent.channel.send(spec_);
  }
}

void AgentPool::receive(std::size_t index, std::vector<AgentEvent>& events) {
  Agent& agent = agents_[index];
  std::string& tail = agent.ssh_error_tail += drain(agent.ssh_errors);
  tail.erase(0, tail.size() - std::min(tail.size(), kMaxSshErrorBytes));
  if (agent.preamble) receive_greeting(agent, *agent.preamble);
  if (agent.preamble) {
    agent.channel.input().watch_readable();
    char letter = 0;
    if (::recv(agent.channel.input().get(), &letter, 1, MSG_PEEK) != 0) return;
    throw Error(ErrorCode::peer, describe_end(index));
  }

  agent.channel.flush();
  if (agent.channel.receive()) agent.last_received = clock_.elapsed();
  while (const auto message = agent.channel.next()) {
    auto event = decode<Event>(*message);
    if (const auto* failure = std::get_if<AgentError>(&event)) {
      throw Error(ErrorCode::peer, failure->message);
    }
    if (!std::holds_alternative<Heartbeat>(event)) events.push_back({index, std::move(event)});
  }
  if (agent.channel.has_ended()) throw Error(ErrorCode::peer, describe_end(index));
  if (!agent.is_local && heartbeat_timeout_ &&
      clock_.elapsed() - agent.last_received > *heartbeat_timeout_) {
    throw Error(ErrorCode::peer, concat("it has not been heard from for ", *heartbeat_timeout_));
  }
}

std::string AgentPool::describe_end(std::size_t index) {
  Agent& agent = agents_[index];
  int status = 0;
  pid_t ended = 0;
  for (Stopwatch stopwatch; ended == 0 && stopwatch.elapsed() < 1s;
       std::this_thread::sleep_for(1ms)) {
    ended = ::waitpid(agent.pid, &status, WNOHANG);
  }
  agent.ssh_error_tail += drain(agent.ssh_errors);
  const std::string description = ended > 0 ? describe_exit(status) : "hung up";
  if (agent.is_local) return concat("its agent ", description);
  constexpr int kNotFound = 127;
  if (agent.preamble && WIFEXITED(status) && WEXITSTATUS(status) == kNotFound) {
    return concat("it has no roundelrun, at ", own_program(), " or in its PATH",
                  ssh_error_suffix(index));
  }
  return concat("ssh ", description, ssh_error_suffix(index));
}

}  // namespace roundel::launcher
