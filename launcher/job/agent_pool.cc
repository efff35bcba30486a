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

constexpr Duration kTimeToCleanUp = 4s;
constexpr std::size_t kMostSaid = 2000;

/// The only words that a remote shell ever sees. The job's own travel on standard input. The agent
/// is looked for where this program is, and then in the host's PATH.
std::string remote_command() {
  return concat(R"(exec /bin/sh -c 'test -x "$0" && exec "$0" "$1"; exec roundelrun "$1"' ')",
                replaced(own_program(), "'", R"('\'')"), "' ", kAgentFlag);
}

std::vector<std::string> ssh_command(const Host& host, const Options& options) {
  // Nobody is there to type a password, or to accept a key that is seen for the first time.
  std::vector<std::string> command{"ssh",           "-T", "-o",
                                   "BatchMode=yes", "-o", "StrictHostKeyChecking=accept-new"};
  command.insert(command.end(), options.ssh_arguments.begin(), options.ssh_arguments.end());
  command.insert(command.end(), {"--", host.destination, remote_command()});
  return command;
}

File copy_of(const File& file) {
  return File::checked(::fcntl(file.get(), F_DUPFD_CLOEXEC, 0), "copy a socket");
}

}  // namespace

AgentPool::AgentPool(net::EventLoop& loop, const Options& options, const JobSpec& spec,
                     Timeout silent)
    : loop_(loop), options_(options), spec_(encode<Order>(spec)), silent_(silent) {}

AgentPool::~AgentPool() {
  for (Agent& agent : agents_) {
    agent.channel.hang_up();
    // One that has not greeted has started nothing.
    agent.is_gone = agent.is_gone || agent.preamble;
  }
  const auto is_through = [](Agent& agent) {
    std::array<char, 65'536> unwanted{};
    const ssize_t size = ::read(agent.channel.input().get(), unwanted.data(), unwanted.size());
    return agent.is_gone || size == 0 || (size < 0 && errno != EAGAIN);
  };
  for (net::Waiter waiter(loop_, kTimeToCleanUp); true;) {
    std::erase_if(agents_, is_through);
    for (const Agent& agent : agents_) agent.channel.input().watch_readable();
    if (agents_.empty() || !waiter.wait()) break;
  }
  end_descendants();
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

void AgentPool::send(std::size_t agent, const Order& order) {
  if (!agents_[agent].is_gone) agents_[agent].channel.send(encode(order));
}

void AgentPool::send_all(const Order& order) {
  for (std::size_t agent = 0; agent < agents_.size(); ++agent) send(agent, order);
}

void AgentPool::dismiss(std::size_t agent) {
  Agent& dismissed = agents_[agent];
  if (std::exchange(dismissed.is_gone, true)) return;
  dismissed.channel.close();
  dismissed.ssh_errors = {};
  // Over a link that is cut, ssh would linger for hours. The agent sees its orders end either way.
  if (!dismissed.is_local) kill_group(dismissed.pid);
}

bool AgentPool::owns(pid_t pid) const {
  return std::ranges::any_of(agents_, [=](auto& each) { return !each.is_gone && each.pid == pid; });
}

std::string AgentPool::last_words(std::size_t agent) const {
  std::vector<std::string> lines = split(agents_[agent].said, '\n');
  std::erase_if(lines, [](auto& line) { return line.starts_with("Warning: Permanently added"); });
  return lines.empty() ? "" : concat("; ssh said: ", join(lines, " "));
}

std::vector<AgentPool::News> AgentPool::take() {
  const bool is_time_to_beat = clock_.elapsed() >= next_beat_;
  if (is_time_to_beat) next_beat_ = clock_.elapsed() + kBeatPeriod;
  std::vector<News> news;
  for (std::size_t index = 0; index < agents_.size(); ++index) {
    Agent& agent = agents_[index];
    if (agent.is_gone) continue;
    if (is_time_to_beat && !agent.is_local && !agent.preamble) send(index, Beat{});
    try {
      hear(index, news);
    } catch (const Error& error) {
      dismiss(index);
      news.push_back({index, Trouble{error.what()}});
    }
  }
  return news;
}

/// A byte at a time, since what follows is the channel's.
void AgentPool::hear_greeting(Agent& agent, std::string& preamble) {
  for (char letter = 0; ::read(agent.channel.input().get(), &letter, 1) == 1; preamble += letter) {
    const std::size_t start = letter == '\n' ? preamble.rfind(kGreeting) : std::string::npos;
    if (start == std::string::npos) continue;
    const std::string version = preamble.substr(start + kGreeting.size());
    if (version != ROUNDEL_VERSION) {
      throw invalid_argument("it has Roundel ", version, ", but the launcher is " ROUNDEL_VERSION);
    }
    agent.preamble.reset();
    agent.last_heard = clock_.elapsed();
    return agent.channel.send(spec_);
  }
}

void AgentPool::hear(std::size_t index, std::vector<News>& news) {
  Agent& agent = agents_[index];
  agent.said += drain(agent.ssh_errors);
  agent.said.erase(0, agent.said.size() - std::min(agent.said.size(), kMostSaid));
  if (agent.preamble) hear_greeting(agent, *agent.preamble);
  if (agent.preamble) {
    agent.channel.input().watch_readable();
    char letter = 0;
    if (::recv(agent.channel.input().get(), &letter, 1, MSG_PEEK) != 0) return;
    throw Error(ErrorCode::peer, explain_end(index));
  }

  agent.channel.flush();
  if (agent.channel.receive()) agent.last_heard = clock_.elapsed();
  while (const auto message = agent.channel.next()) {
    auto event = decode<Event>(*message);
    if (const auto* trouble = std::get_if<Trouble>(&event)) {
      throw Error(ErrorCode::peer, trouble->message);
    }
    if (!std::holds_alternative<Beat>(event)) news.push_back({index, std::move(event)});
  }
  if (agent.channel.has_ended()) throw Error(ErrorCode::peer, explain_end(index));
  if (!agent.is_local && silent_ && clock_.elapsed() - agent.last_heard > *silent_) {
    throw Error(ErrorCode::peer, concat("it has not been heard from for ", *silent_));
  }
}

std::string AgentPool::explain_end(std::size_t index) {
  Agent& agent = agents_[index];
  int status = 0;
  pid_t ended = 0;
  for (Stopwatch watch; ended == 0 && watch.elapsed() < 1s; std::this_thread::sleep_for(1ms)) {
    ended = ::waitpid(agent.pid, &status, WNOHANG);
  }
  agent.said += drain(agent.ssh_errors);
  const std::string fate = ended > 0 ? describe_exit(status) : "hung up";
  if (agent.is_local) return concat("its agent ", fate);
  constexpr int kNotFound = 127;
  if (agent.preamble && WIFEXITED(status) && WEXITSTATUS(status) == kNotFound) {
    return concat("it has no roundelrun, at ", own_program(), " or in its PATH", last_words(index));
  }
  return concat("ssh ", fate, last_words(index));
}

}  // namespace roundel::launcher
