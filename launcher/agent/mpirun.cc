#include "launcher/agent/mpirun.h"

#include <pwd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <thread>
#include <utility>

#include "base/limits.h"
#include "base/overloaded.h"
#include "launcher/agent/stand_ins.h"
#include "launcher/common/processes.h"
#include "net/bootstrap/launch_info.h"
#include "net/machine.h"
#include "net/socket.h"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// Open MPI 4 and 5 name the same things differently, and each ignores the other's names.
Environment::Values parameters(const std::string& shell) {
  return {
      {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
      {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
      {"OMPI_MCA_plm_rsh_agent", shell},
      {"PRTE_MCA_plm_ssh_agent", shell},
      {"OMPI_MCA_plm_rsh_no_tree_spawn", "1"},
      {"PRTE_MCA_plm_ssh_no_tree_spawn", "1"},
      // The daemons have the same environment already, and it has been through no shell.
      {"OMPI_MCA_plm_rsh_pass_environ_mca_params", "0"},
      {"PRTE_MCA_plm_ssh_pass_environ_mca_params", "0"},
      {"OMPI_MCA_orte_keep_fqdn_hostnames", "1"},
      {"PRTE_MCA_prte_keep_fqdn_hostnames", "1"},
      // The hosts need only reach the first.
      {"OMPI_MCA_routed", "direct"},
      {"PRTE_MCA_rml_base_radix", "16384"},
      // Faults are for Roundel to report.
      {"OMPI_MCA_orte_allowed_exit_without_sync", "1"},
      {"PRTE_MCA_prte_allowed_exit_without_sync", "1"},
      {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
  };
}

/// Left alone, Open MPI tries every interface, and hangs on those that lead nowhere.
Environment::Values keep_to_routes(const std::vector<std::string>& addresses) {
  std::set<std::string> names;
  for (const auto& [name, address] : net::interfaces()) {
    if (std::ranges::count(addresses, address.host()) != 0) names.insert(name);
  }
  if (names.empty()) return {};
  const std::string list = join(names, ",");
  const bool is_ipv6 = addresses.front().find(':') != std::string::npos;
  return {{"OMPI_MCA_btl_tcp_if_include", list},
          {"OMPI_MCA_btl_tcp_disable_family", is_ipv6 ? "4" : "6"},
          {"OMPI_MCA_oob_tcp_if_include", list},
          {"PRTE_MCA_prte_if_include", list}};
}

/// The one that sshd would use, which is the one that mpirun writes its commands for.
std::string login_shell() {
  const passwd* const user = ::getpwuid(::getuid());  // NOLINT(concurrency-mt-unsafe): one thread.
  return user != nullptr && ::access(user->pw_shell, X_OK) == 0 ? user->pw_shell : "/bin/sh";
}

}  // namespace

void look_for_mpi(const Environment& environment, Ready& ready) try {
  if (ROUNDEL_MPI_BUILT == 0) {
    throw invalid_argument("Roundel was built without MPI. Install libopenmpi-dev, then Roundel");
  }
  Pipe pipe = Pipe::open();
  const pid_t pid = spawn({.command = {"mpirun", "--version"},
                           .environment = environment.values(),
                           .files = {{STDOUT_FILENO, pipe.write_end.get()}}});
  pipe.write_end = {};
  std::string text;
  net::EventLoop loop;
  net::WatchedFile output(loop, std::move(pipe.read_end));
  for (net::Waiter waiter(loop, 10s); output && waiter.wait();) text += drain(output);
  ::kill(pid, SIGKILL);
  ::waitpid(pid, nullptr, 0);

  // "mpirun (Open MPI) 4.1.4", or from some builds "mpirun (OpenRTE) 4.1.4"
  const std::string line = text.substr(0, text.find('\n'));
  const std::string version = line.substr(line.rfind(' ') + 1);
  if (line.find(" (Open") == std::string::npos ||
      parse_number<int>(version.substr(0, version.find('.'))) < 4) {
    throw invalid_argument("mpirun is not Open MPI 4 or later, but says \"", trimmed(line), "\"");
  }
  ready.mpi_version = version;
} catch (const Error& error) {
  ready.mpi_obstacle = error.what();
}

Mpirun::Mpirun(net::EventLoop& loop, const JobSpec& spec, const Start& start)
    : loop_(loop),
      environment_(spec.environment),
      route_variables_(keep_to_routes(start.route_addresses)),
      seats_(start.ranks.size()) {
  // A batch system would have mpirun start its daemons some other way.
  std::erase_if(environment_, [](const auto& entry) {
    return entry.first.starts_with("SLURM_") || entry.first.starts_with("PBS_");
  });
  // This path has no space or colon for mpirun to split it at.
  const std::string self = concat("/proc/", ::getpid(), "/exe");
  environment_.merge(parameters(concat(self, " ", kShellFlag)));
  environment_.insert(route_variables_.begin(), route_variables_.end());
  environment_[std::string(kStandInVariable)] = self;
  environment_[std::string(kSocketsVariable)] = spec.socket_prefix;
  environment_[std::string(net::kTokenVariable)] = spec.token;

  const auto open_door = [&](const std::string& door) {
    doors_.emplace_back(loop, net::listen_at(net::Address::parse(spec.socket_prefix + door)),
                        net::Credentials{spec.token, door}, limits::kRanks);
  };
  for (Rank index = 0; index < std::ssize(seats_); ++index) {
    open_door(seat_door(start.first_rank + index));
  }
  if (start.mpirun.empty()) return;
  open_door(std::string(kShellDoor));
  this->start(start.mpirun, "mpirun");
}

Mpirun::~Mpirun() {
  seated_.clear();
  doors_.clear();
  if (pid_ == 0 || (has_handed_over_ && await_exit(1s))) return;
  ::kill(pid_, SIGTERM);
  await_exit(1s);
}

void Mpirun::start_daemon(std::string shell_command) {
  // Open MPI 5 passes the first host's interfaces on, whatever it is told.
  constexpr std::string_view kInterfaces = "--prtemca prte_if_include \"";
  const std::size_t begin = shell_command.find(kInterfaces);
  if (begin != std::string::npos && !route_variables_.empty()) {
    shell_command.erase(begin, shell_command.find('"', begin + kInterfaces.size()) + 1 - begin);
  }
  start({login_shell(), "-c", shell_command}, "Open MPI's daemon");
}

std::vector<Event> Mpirun::advance() {
  std::vector<Event> events;
  std::size_t index = 0;
  for (net::Acceptor& door : doors_) {
    for (net::Acceptor::Guest& guest : door.admit()) {
      std::visit(Overloaded{[&](Daemon daemon) { events.emplace_back(std::move(daemon)); },
                            [&](Seat seat) {
                              seats_.at(index) = without_our_own(std::move(seat));
                              seated_.push_back(std::move(guest.line));
                            }},
                 decode<Errand>(guest.message));
    }
    ++index;
  }
  MpiNews news{.bytes = drain(output_), .fate = std::exchange(fate_, "")};
  if (!news.bytes.empty() || !news.fate.empty()) events.emplace_back(std::move(news));
  return events;
}

std::optional<std::vector<Seat>> Mpirun::take_seats() {
  if (seated_.size() < seats_.size() || std::exchange(has_handed_over_, true)) return std::nullopt;
  return seats_;
}

void Mpirun::note_exit(pid_t pid, int wait_status) {
  if (pid != pid_) return;
  pid_ = 0;
  fate_ = concat(name_, " ", describe_exit(wait_status));
  loop_.post();
}

void Mpirun::start(std::vector<std::string> command, std::string name) {
  Pipe pipe = Pipe::open();
  const int output = pipe.write_end.get();
  pid_ = spawn({.command = std::move(command),
                .environment = environment_,
                .files = {{STDOUT_FILENO, output}, {STDERR_FILENO, output}},
                .death_signal = SIGTERM});
  name_ = std::move(name);
  output_ = {loop_, std::move(pipe.read_end)};
}

/// Leaves what mpirun has added. A login shell, or mpirun's own folder, must not get ahead in the
/// user's paths.
Seat Mpirun::without_our_own(Seat seat) const {
  std::erase_if(seat.environment, [&](const auto& entry) {
    const auto& [name, value] = entry;
    const auto ours = environment_.find(name);
    return ours != environment_.end() && (ours->second == value || name.ends_with("PATH"));
  });
  for (const auto& [name, value] : route_variables_) seat.environment[name] = value;
  return seat;
}

bool Mpirun::await_exit(Duration most) {
  for (Stopwatch watch; watch.elapsed() < most; std::this_thread::sleep_for(2ms)) {
    drain(output_);
    if (::waitpid(pid_, nullptr, WNOHANG) != 0) return true;
  }
  return false;
}

}  // namespace roundel::launcher
