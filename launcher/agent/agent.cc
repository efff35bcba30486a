#include "launcher/agent/agent.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/non_movable.h"
#include "base/process_limits.h"
#include "base/settings.h"
#include "launcher/agent/interfaces.h"
#include "launcher/agent/message_relay.h"
#include "launcher/agent/mpirun.h"
#include "launcher/agent/route_finder.h"
#include "launcher/agent/torch_backend.h"
#include "launcher/common/channel.h"
#include "launcher/common/processes.h"
#include "launcher/common/protocol.h"
#include "net/inspection_address.h"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// Added to the peer timeout, so that the ranks report their own errors first.
constexpr Duration kLauncherTimeoutMargin = 3s;
constexpr std::size_t kMaxBacklog = std::size_t{1} << 20;
/// Where a rank of `roundel.run` finds its task, and writes its result.
constexpr int kTaskDescriptor = 3;
constexpr int kResultDescriptor = 4;

struct Child {
  Rank rank;
  pid_t pid = 0;
  std::map<Stream, net::WatchedFile> pipes;
  bool running = true;
};

File memory_file(std::string_view bytes) {
  File file = File::checked(::memfd_create("roundel-task", MFD_CLOEXEC), "store the task");
  if (!write_all(file.get(), bytes)) throw errno_error("store the task");
  return file;
}

class Agent : NonMovable {
 public:
  Agent(File requests, File events, bool is_local)
      : channel_(loop_, std::move(requests), std::move(events)), is_local_(is_local) {}

  ~Agent() {
    signal_all(SIGKILL);
    mpi_.reset();
    kill_descendants();
  }

  void run() try {
    while (!channel_.has_ended()) step();
  } catch (...) {
    report(AgentError{current_error().what()});
  }

 private:
  void report(const Event& event) { channel_.send(encode(event)); }

  void step() {
    loop_.wait();
    channel_.flush();
    if (channel_.receive()) last_received_ = clock_.elapsed();
    while (const auto message = channel_.next()) {
      std::visit([this](const auto& request) { this->handle(request); }, decode<Request>(*message));
    }
    while (const auto signal = signals_.take()) {
      if (*signal == SIGCHLD) continue;
      throw Error(ErrorCode::system, concat("its agent got ", signal_name(*signal)));
    }

    if (const auto route = route_finder_ ? route_finder_->advance() : std::nullopt) report(*route);
    if (mpi_) advance_mpi(*mpi_);
    if (!throttled_ && channel_.backlog() < kMaxBacklog) {
      for (Child& child : children_) relay(child);
    }
    reap();
    check_launcher_timeout();
    if (!is_local_ && clock_.elapsed() >= next_heartbeat_ && channel_.backlog() == 0) {
      next_heartbeat_ = clock_.elapsed() + kHeartbeatPeriod;
      report(Heartbeat{});
    }
  }

  void check_launcher_timeout() {
    if (suspended_) last_received_ = clock_.elapsed();
    const Timeout limit = net::extended(settings_.peer_timeout, kLauncherTimeoutMargin);
    if (is_local_ || !limit || clock_.elapsed() - last_received_ <= *limit) return;
    throw Error(ErrorCode::peer, concat("it heard nothing from the launcher for ", *limit));
  }

  static void handle(Heartbeat /*heartbeat*/) {}
  void handle(Throttle throttle) { throttled_ = throttle.on; }

  void handle(const JobSpec& spec) {
    spec_ = spec;
    const Environment own = Environment::current();
    spec_.environment.insert(own.values().begin(), own.values().end());
    const Environment environment(spec_.environment);
    settings_ = Settings::from(environment);
    replaces_torch_backend_ = environment.find(kTorchBackendVariable).has_value();
    if (replaces_torch_backend_) guard_torch_backends(spec_.environment);
    if (!is_local_ && ::chdir(spec.directory.c_str()) != 0) {
      throw errno_error(concat("enter ", spec.directory));
    }
    check_program(spec.command.at(0), environment);
    route_finder_.emplace(loop_, spec.token, settings_);
    peer_failures_.emplace(loop_, address_, spec.token);

    HostInfo info{.host_name = net::host_name(),
                  .machine = net::Machine::current(),
                  .processors = static_cast<int>(allowed_processors().size())};
    if (spec.is_elastic) {
      spec_.environment[std::string(kRelayVariable)] =
          message_relay_.emplace(loop_, address_ + "-elastic").address();
      info.rendezvous = route_finder_->reserve_rendezvous_port();
    } else {
      // An inherited value would belong to an enclosing job.
      spec_.environment.erase(std::string(kRelayVariable));
      info.store_port = route_finder_->reserve_store_port();
    }
    if (spec.may_use_mpi) detect_mpi(environment, info);
    if (const auto ends = split(own.text("SSH_CONNECTION"), ' '); !is_local_ && ends.size() == 4) {
      info.ssh_client = ends[0];
      info.ssh_server = ends[2];
    }
    report(info);
  }

  void handle(Listen listen) { report(require(route_finder_).listen(listen.on_loopback)); }
  void handle(const Probe& probe) { require(route_finder_).probe(probe.addresses); }

  void handle(const Start& start) {
    require(route_finder_).stop_listening();
    start_ = start;
    // mpirun must not get these, or it might pass one host's interfaces on to the others.
    const Environment::Values nccl = nccl_interfaces(start, Environment(spec_.environment));
    for (Environment::Values& rank : start_.ranks) rank.insert(nccl.begin(), nccl.end());
    if (start.use_mpi) {
      mpi_.emplace(loop_, spec_, start);
    } else {
      start_ranks(std::vector<MpiSlot>(start.ranks.size()));
    }
  }

  void handle(const StartDaemon& daemon) { require(mpi_).start_daemon(daemon.shell_command); }

  void handle(Signal signal) {
    if (signal.number == SIGTSTP || signal.number == SIGCONT) suspended_ = signal.number == SIGTSTP;
    signal_all(signal.number);
  }

  void handle(const WorkerMessage& message) { require(message_relay_).deliver(message); }

  void handle(Inspect /*request*/) {
    for (const Child& child : children_) inspection_relay_.deliver({.worker = child.rank});
  }

  void handle(KillWorker request) {
    const auto child = std::ranges::find(children_, request.worker, &Child::rank);
    if (child == children_.end()) return;
    if (child->running) ::kill(child->pid, SIGKILL);
    kill_group(child->pid);
  }

  template <typename Component>
  static Component& require(std::optional<Component>& component) {
    if (!component) throw wire::malformed("a request has come too early");
    return *component;
  }

  void advance_mpi(Mpirun& mpi) {
    for (const Event& event : mpi.advance()) report(event);
    if (const auto slots = mpi.take_slots()) start_ranks(*slots);
  }

  void start_ranks(const std::vector<MpiSlot>& slots) {
    const File task = spec_.task.empty() ? File() : memory_file(spec_.task);
    for (std::size_t index = 0; index < slots.size(); ++index) {
      ProcessSpec process{.command = spec_.command,
                          .environment = start_.ranks[index],
                          .processors = slots[index].processors};
      process.environment.emplace(net::kAgentVariable, address_);
      for (const auto* layer : {&slots[index].environment, &std::as_const(spec_.environment)}) {
        process.environment.insert(layer->begin(), layer->end());
      }
      start_rank(start_.first_rank + static_cast<Rank>(index), std::move(process), task);
    }
    report(Started{});
  }

  void start_rank(Rank rank, ProcessSpec process, const File& task) {
    Child child{.rank = rank};
    process.environment[std::string(kWorkerVariable)] = to_text(rank);
    std::vector<File> write_ends;
    const auto connect = [&](Stream stream, int descriptor) {
      Pipe pipe = Pipe::open();
      process.files[descriptor] = write_ends.emplace_back(std::move(pipe.write_end)).get();
      child.pipes[stream] = {loop_, std::move(pipe.read_end)};
    };
    connect(Stream::output, STDOUT_FILENO);
    connect(Stream::errors, STDERR_FILENO);
    if (rank == 0 && is_local_) process.files[STDIN_FILENO] = STDIN_FILENO;
    if (task) {
      process.files[kTaskDescriptor] = task.get();
      connect(Stream::result, kResultDescriptor);
    }
    child.pid = spawn(process);
    children_.push_back(std::move(child));
  }

  void relay(Child& child) {
    for (auto& [stream, pipe] : child.pipes) {
      std::string bytes = drain(pipe);
      if (!bytes.empty()) report(Output{child.rank, stream, std::move(bytes)});
    }
    const auto is_closed = [](const auto& entry) { return !entry.second; };
    if (std::erase_if(child.pipes, is_closed) != 0 && child.pipes.empty()) {
      report(OutputClosed{child.rank});
    }
  }

  void signal_all(int signal) {
    for (const Child& child : children_) {
      if (!child.running) continue;
      // A rank may have moved to another group.
      ::kill(::getpgid(child.pid) == child.pid ? -child.pid : child.pid, signal);
    }
  }

  void forward_messages() {
    if (message_relay_) {
      for (WorkerMessage& message : message_relay_->take()) report(std::move(message));
    }
    for (auto& [worker, bytes] : inspection_relay_.take()) {
      report(InspectionAnswer{worker, std::move(bytes)});
    }
    while (const auto failure = peer_failures_ ? peer_failures_->take() : std::nullopt)
      report(*failure);
  }

  /// A rank's messages and output are sent before its exit status.
  void reap() {
    forward_messages();
    int status = 0;
    for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
      const bool has_ended = WIFEXITED(status) || WIFSIGNALED(status);
      if (mpi_ && has_ended) mpi_->record_exit(pid, status);
      const auto child = std::ranges::find_if(
          children_, [pid](const Child& each) { return each.running && each.pid == pid; });
      if (child == children_.end()) continue;
      child->running = !has_ended;
      forward_messages();
      relay(*child);
      if (status == 0) warn_if_torch_backend_unused(child->rank);
      report(StatusChange{child->rank, status});
    }
  }

  /// Every rank that starts Roundel connects to the inspection relay. One warning a host is enough.
  void warn_if_torch_backend_unused(Rank rank) {
    if (replaces_torch_backend_ && rank == start_.first_rank && !inspection_relay_.was_used()) {
      report(Output{rank, Stream::errors, std::string(kTorchBackendUnused)});
    }
  }

  net::EventLoop loop_;
  Channel channel_;
  bool is_local_;
  Signals signals_{loop_, {SIGCHLD, SIGINT, SIGTERM, SIGHUP}};
  Stopwatch clock_;
  Duration last_received_{};
  Duration next_heartbeat_{};
  bool throttled_ = false;
  bool suspended_ = false;
  bool replaces_torch_backend_ = false;

  /// Its environment also has the agent's own variables, unless the launcher set them.
  JobSpec spec_;
  Settings settings_;
  Start start_;
  std::string address_ = "@roundel-agent-" + net::random_token();
  MessageRelay inspection_relay_{loop_, net::inspection_address(address_)};
  std::optional<net::PeerFailureListener> peer_failures_;
  std::optional<RouteFinder> route_finder_;
  std::optional<Mpirun> mpi_;
  std::optional<MessageRelay> message_relay_;
  std::vector<Child> children_;
};

}  // namespace

int run_agent(File requests, File events, bool is_local) {
  (void)std::signal(SIGPIPE, SIG_IGN);
  become_subreaper();
  write_all(events.get(), concat(kGreeting, ROUNDEL_VERSION "\n"));
  Agent(std::move(requests), std::move(events), is_local).run();
  return 0;
}

}  // namespace roundel::launcher
