#include "launcher/agent/agent.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/non_movable.h"
#include "base/processors.h"
#include "base/settings.h"
#include "launcher/agent/lobby.h"
#include "launcher/agent/mpirun.h"
#include "launcher/agent/routes.h"
#include "launcher/common/channel.h"
#include "launcher/common/processes.h"
#include "launcher/common/protocol.h"
#include "net/bootstrap/peer_failures.h"
#include "net/machine.h"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// Beyond the peer timeout, so that ranks get their own errors first.
constexpr Duration kExtraPatience = 3s;
constexpr std::size_t kMostBacklog = std::size_t{1} << 20;
/// Where a rank of `roundel.run` finds its task, and writes its result.
constexpr int kTaskDescriptor = 3;
constexpr int kResultDescriptor = 4;

struct Child {
  Rank rank;
  pid_t pid = 0;
  std::map<Stream, net::WatchedFile> pipes;
  bool running = true;
};

File file_holding(std::string_view bytes) {
  File file = File::checked(::memfd_create("roundel-task", MFD_CLOEXEC), "store the task");
  if (!write_all(file.get(), bytes)) throw errno_error("store the task");
  return file;
}

class Agent : NonMovable {
 public:
  Agent(File orders, File events, bool is_local)
      : channel_(loop_, std::move(orders), std::move(events)), is_local_(is_local) {}

  ~Agent() {
    signal_all(SIGKILL);
    mpi_.reset();
    end_descendants();
  }

  void run() try {
    while (!channel_.has_ended()) step();
  } catch (...) {
    report(Trouble{current_error().what()});
  }

 private:
  void report(const Event& event) { channel_.send(encode(event)); }

  void step() {
    loop_.wait();
    channel_.flush();
    if (channel_.receive()) last_heard_ = clock_.elapsed();
    while (const auto message = channel_.next()) {
      std::visit([this](const auto& order) { this->obey(order); }, decode<Order>(*message));
    }
    while (const auto signal = signals_.take()) {
      if (*signal == SIGCHLD) continue;
      throw Error(ErrorCode::system, concat("its agent got ", signal_name(*signal)));
    }

    if (routes_) {
      if (const auto route = routes_->advance()) report(*route);
    }
    if (mpi_) attend_mpi(*mpi_);
    if (!throttled_ && channel_.backlog() < kMostBacklog) {
      for (Child& child : children_) relay(child);
    }
    reap();
    check_for_launcher();
    if (!is_local_ && clock_.elapsed() >= next_beat_ && channel_.backlog() == 0) {
      next_beat_ = clock_.elapsed() + kBeatPeriod;
      report(Beat{});
    }
  }

  void check_for_launcher() {
    if (suspended_) last_heard_ = clock_.elapsed();
    const Timeout limit = net::extended(settings_.peer_timeout, kExtraPatience);
    if (is_local_ || !limit || clock_.elapsed() - last_heard_ <= *limit) return;
    throw Error(ErrorCode::peer, concat("it heard nothing from the launcher for ", *limit));
  }

  static void obey(Beat /*beat*/) {}
  void obey(Throttle throttle) { throttled_ = throttle.on; }

  void obey(const JobSpec& spec) {
    spec_ = spec;
    const Environment own = Environment::current();
    spec_.environment.insert(own.values().begin(), own.values().end());
    const Environment environment(spec_.environment);
    settings_ = Settings::from(environment);
    if (!is_local_ && ::chdir(spec.directory.c_str()) != 0) {
      throw errno_error(concat("enter ", spec.directory));
    }
    check_program(spec.command.at(0), environment);
    routes_.emplace(loop_, spec.token, settings_);
    complaints_.emplace(loop_, address_, spec.token);

    const net::Machine machine = net::Machine::current();
    Ready ready{.host_name = net::host_name(),
                .kernel = machine.kernel,
                .network = machine.network,
                .processors = static_cast<int>(allowed_processors().size())};
    if (spec.is_elastic) {
      spec_.environment[std::string(kLobbyVariable)] = lobby_.emplace(loop_).address();
      ready.rendezvous = routes_->offer();
    } else {
      // It would be that of a job around this one.
      spec_.environment.erase(std::string(kLobbyVariable));
      ready.store_port = routes_->set_port_aside();
    }
    if (spec.may_use_mpi) look_for_mpi(environment, ready);
    if (const auto ends = split(own.text("SSH_CONNECTION"), ' '); !is_local_ && ends.size() == 4) {
      ready.ssh_client = ends[0];
      ready.ssh_server = ends[2];
    }
    report(ready);
  }

  void obey(Listen listen) { report(briefed(routes_).listen(listen.on_loopback)); }
  void obey(const Probe& probe) { briefed(routes_).probe(probe.addresses); }

  void obey(const Start& start) {
    briefed(routes_).stop_answering();
    start_ = start;
    if (start.use_mpi) {
      mpi_.emplace(loop_, spec_, start);
    } else {
      start_ranks(std::vector<Seat>(start.ranks.size()));
    }
  }

  void obey(const Daemon& daemon) { briefed(mpi_).start_daemon(daemon.shell_command); }

  void obey(Signal signal) {
    if (signal.number == SIGTSTP || signal.number == SIGCONT) suspended_ = signal.number == SIGTSTP;
    signal_all(signal.number);
  }

  void obey(const Note& note) { briefed(lobby_).deliver(note); }

  void obey(Evict evict) {
    const auto child = std::ranges::find(children_, evict.worker, &Child::rank);
    if (child == children_.end()) return;
    if (child->running) ::kill(child->pid, SIGKILL);
    kill_group(child->pid);
  }

  template <typename Part>
  static Part& briefed(std::optional<Part>& part) {
    if (!part) throw wire::malformed("an order has come too early");
    return *part;
  }

  void attend_mpi(Mpirun& mpi) {
    for (const Event& event : mpi.advance()) report(event);
    if (const auto seats = mpi.take_seats()) start_ranks(*seats);
  }

  void start_ranks(const std::vector<Seat>& seats) {
    const File task = spec_.task.empty() ? File() : file_holding(spec_.task);
    for (std::size_t index = 0; index < seats.size(); ++index) {
      Launch launch{.command = spec_.command,
                    .environment = start_.ranks[index],
                    .processors = seats[index].processors};
      launch.environment.emplace(net::kAgentVariable, address_);
      for (const auto* layer : {&seats[index].environment, &std::as_const(spec_.environment)}) {
        launch.environment.insert(layer->begin(), layer->end());
      }
      start_rank(start_.first_rank + static_cast<Rank>(index), std::move(launch), task);
    }
    report(Started{});
  }

  void start_rank(Rank rank, Launch launch, const File& task) {
    Child child{.rank = rank};
    std::vector<File> write_ends;
    const auto connect = [&](Stream stream, int descriptor) {
      Pipe pipe = Pipe::open();
      launch.files[descriptor] = write_ends.emplace_back(std::move(pipe.write_end)).get();
      child.pipes[stream] = {loop_, std::move(pipe.read_end)};
    };
    connect(Stream::output, STDOUT_FILENO);
    connect(Stream::errors, STDERR_FILENO);
    if (rank == 0 && is_local_) launch.files[STDIN_FILENO] = STDIN_FILENO;
    if (task) {
      launch.files[kTaskDescriptor] = task.get();
      connect(Stream::result, kResultDescriptor);
    }
    child.pid = spawn(launch);
    children_.push_back(std::move(child));
  }

  void relay(Child& child) {
    for (auto& [stream, pipe] : child.pipes) {
      std::string bytes = drain(pipe);
      if (!bytes.empty()) report(Output{child.rank, stream, std::move(bytes)});
    }
    const auto is_closed = [](const auto& entry) { return !entry.second; };
    if (std::erase_if(child.pipes, is_closed) != 0 && child.pipes.empty())
      report(Silence{child.rank});
  }

  void signal_all(int signal) {
    for (const Child& child : children_) {
      if (!child.running) continue;
      // A rank may have moved to another group.
      ::kill(::getpgid(child.pid) == child.pid ? -child.pid : child.pid, signal);
    }
  }

  void pass_on_words() {
    for (Note& note : lobby_ ? lobby_->take() : std::vector<Note>()) report(std::move(note));
    while (const auto complaint = complaints_ ? complaints_->take() : std::nullopt) {
      report(Blame{complaint->from, complaint->about, complaint->message});
    }
  }

  /// What a rank has said goes ahead of the news of its end.
  void reap() {
    pass_on_words();
    int status = 0;
    for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
      const bool has_ended = WIFEXITED(status) || WIFSIGNALED(status);
      if (mpi_ && has_ended) mpi_->note_exit(pid, status);
      const auto child = std::ranges::find_if(
          children_, [pid](const Child& each) { return each.running && each.pid == pid; });
      if (child == children_.end()) continue;
      child->running = !has_ended;
      pass_on_words();
      relay(*child);
      report(Change{child->rank, status});
    }
  }

  net::EventLoop loop_;
  Channel channel_;
  bool is_local_;
  Signals signals_{loop_, {SIGCHLD, SIGINT, SIGTERM, SIGHUP}};
  Stopwatch clock_;
  Duration last_heard_{};
  Duration next_beat_{};
  bool throttled_ = false;
  bool suspended_ = false;

  /// With the agent's own environment beneath the launcher's.
  JobSpec spec_;
  Settings settings_;
  Start start_;
  std::string address_ = "@roundel-agent-" + net::random_token();
  std::optional<net::PeerFailureListener> complaints_;
  std::optional<Routes> routes_;
  std::optional<Mpirun> mpi_;
  std::optional<Lobby> lobby_;
  std::vector<Child> children_;
};

}  // namespace

int run_agent(File orders, File events, bool is_local) {
  (void)std::signal(SIGPIPE, SIG_IGN);
  adopt_orphans();
  write_all(events.get(), concat(kGreeting, ROUNDEL_VERSION "\n"));
  Agent(std::move(orders), std::move(events), is_local).run();
  return 0;
}

}  // namespace roundel::launcher
