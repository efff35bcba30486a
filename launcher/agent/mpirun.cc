#include "launcher/agent/mpirun.h"

#include <pwd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>
#include <utility>

#include "base/limits.h"
#include "base/overloaded.h"
#include "launcher/agent/mpi_placeholders.h"
#include "launcher/common/processes.h"
#include "net/bootstrap/launch_info.h"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// Makes mpirun start its daemons through the placeholder `program`, on the hosts that it is given.
/// These override the user's and the site's values, which are meant for an mpirun that runs ssh.
/// Open MPI 4 and 5 have different names for them.
Environment::Values launch_parameters(const std::string& program) {
  // Open MPI 5 crashes if the arguments are empty.
  const std::string flag(kShellPlaceholderFlag);
  return {
      {"OMPI_MCA_plm", "rsh"},
      {"PRTE_MCA_plm", "ssh"},
      {"OMPI_MCA_plm_rsh_agent", program},
      {"PRTE_MCA_plm_ssh_agent", program},
      {"OMPI_MCA_plm_rsh_args", flag},
      {"PRTE_MCA_plm_ssh_args", flag},
      {"OMPI_MCA_orte_default_hostfile", "none"},
      {"PRTE_MCA_prte_default_hostfile", "none"},
      {"OMPI_MCA_plm_rsh_no_tree_spawn", "1"},
      {"PRTE_MCA_plm_ssh_no_tree_spawn", "1"},
      // The daemons inherit this environment from their agents, untouched by any shell.
      {"OMPI_MCA_plm_rsh_pass_environ_mca_params", "0"},
      {"PRTE_MCA_plm_ssh_pass_environ_mca_params", "0"},
      {"OMPI_MCA_orte_keep_fqdn_hostnames", "1"},
      {"PRTE_MCA_prte_keep_fqdn_hostnames", "1"},
  };
}

Environment::Values default_parameters() {
  return {
      {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
      {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
      // Each host then only needs a route to the first host.
      {"OMPI_MCA_routed", "direct"},
      {"PRTE_MCA_rml_base_radix", "16384"},
      // Roundel, not mpirun, reports failed ranks.
      {"OMPI_MCA_orte_allowed_exit_without_sync", "1"},
      {"PRTE_MCA_prte_allowed_exit_without_sync", "1"},
      {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
  };
}

/// For the ranks. Over TCP, the MPI transport's messages of 512 KiB then need no handshake. On a
/// busy link, that would wait behind the data and leave the link idle for a fifth of the time.
constexpr std::pair kEagerLimit{"OMPI_MCA_btl_tcp_eager_limit", "528384"};

/// The user's login shell, which sshd would use and for which mpirun writes its commands.
std::string login_shell() {
  const passwd* const user = ::getpwuid(::getuid());  // NOLINT(concurrency-mt-unsafe): one thread.
  return user != nullptr && ::access(user->pw_shell, X_OK) == 0 ? user->pw_shell : "/bin/sh";
}

}  // namespace

void detect_mpi(const Environment& environment, HostInfo& info) try {
  if (ROUNDEL_MPI_BUILT == 0) {
    throw invalid_argument("Roundel was built without MPI. Install libopenmpi-dev, then Roundel");
  }
  const std::string text = output_of({"mpirun", "--version"}, environment.values());
  // "mpirun (Open MPI) 4.1.4", or from some builds "mpirun (OpenRTE) 4.1.4"
  const std::string line = text.substr(0, text.find('\n'));
  const std::string version = line.substr(line.rfind(' ') + 1);
  if (line.find(" (Open") == std::string::npos ||
      parse_number<int>(version.substr(0, version.find('.'))) < 4) {
    throw invalid_argument("mpirun is not Open MPI 4 or later, but says \"", trimmed(line), "\"");
  }
  info.mpi_version = version;
} catch (const Error& error) {
  info.mpi_error = error.what();
}

Mpirun::Mpirun(net::EventLoop& loop, const JobSpec& spec, const Start& start)
    : loop_(loop),
      environment_(spec.environment),
      interfaces_(mpi_interfaces(start, Environment(spec.environment))),
      folders_(spec, start),
      rank_defaults_{kEagerLimit},
      slots_(start.ranks.size()) {
  // Under a batch system, mpirun would start its daemons without the ssh placeholder.
  std::erase_if(environment_, [](const auto& entry) {
    return entry.first.starts_with("SLURM_") || entry.first.starts_with("PBS_");
  });
  // These older names of plm_rsh_agent would compete with it.
  for (const char* name : {"OMPI_MCA_orte_rsh_agent", "OMPI_MCA_pls_rsh_agent"}) {
    environment_.erase(name);
  }
  // Unlike the real path, this one cannot contain a space or colon, at which mpirun would split it.
  const std::string self = concat("/proc/", ::getpid(), "/exe");
  for (const auto& [name, value] : launch_parameters(self)) {
    environment_[name] = value;
  }
  environment_.merge(default_parameters());
  environment_.insert(interfaces_.daemons.begin(), interfaces_.daemons.end());
  environment_[std::string(kPlaceholderVariable)] = self;
  environment_[std::string(kSocketsVariable)] = spec.socket_prefix;
  environment_[std::string(net::kTokenVariable)] = spec.token;

  const auto listen_for = [&](const std::string& service) {
    acceptors_.emplace_back(loop, net::listen_at(net::Address::parse(spec.socket_prefix + service)),
                            net::Credentials{spec.token, service}, limits::kRanks);
  };
  for (Rank index = 0; index < std::ssize(slots_); ++index) {
    listen_for(rank_service(start.first_rank + index));
  }
  if (!start.mpirun.empty()) listen_for(std::string(kShellService));
  create_folders();
  try {
    if (!start.mpirun.empty()) this->start(start.mpirun, "mpirun");
  } catch (...) {
    folders_.remove();
    throw;
  }
}

Mpirun::~Mpirun() {
  placeholders_.clear();
  acceptors_.clear();
  if (pid_ != 0 && (!are_slots_taken_ || !await_exit(1s))) {
    ::kill(pid_, SIGTERM);
    await_exit(1s);
  }
  folders_.remove();
}

void Mpirun::start_daemon(std::string shell_command) {
  // Open MPI 5 always forwards the first host's interface names, which may be wrong on this host.
  for (const std::string_view option :
       {"--prtemca prte_if_include \"", "--prtemca prte_if_exclude \""}) {
    const std::size_t begin = shell_command.find(option);
    if (begin == std::string::npos || interfaces_.are_daemons_set_by_arguments) continue;
    shell_command.erase(begin, shell_command.find('"', begin + option.size()) + 1 - begin);
  }
  start({login_shell(), "-c", shell_command}, "Open MPI's daemon");
}

std::vector<Event> Mpirun::advance() {
  std::vector<Event> events;
  std::size_t index = 0;
  for (net::Acceptor& acceptor : acceptors_) {
    for (net::Acceptor::Client& client : acceptor.accept()) {
      std::visit(Overloaded{[&](StartDaemon daemon) { events.emplace_back(std::move(daemon)); },
                            [&](MpiSlot slot) {
                              slots_.at(index) = added_by_mpirun(std::move(slot));
                              placeholders_.push_back(std::move(client.connection));
                            }},
                 decode<PlaceholderMessage>(client.message));
    }
    ++index;
  }
  MpiOutput last{drain(output_), std::exchange(exit_description_, "")};
  if (!last.bytes.empty() || !last.exit_description.empty()) events.emplace_back(std::move(last));
  return events;
}

std::optional<std::vector<MpiSlot>> Mpirun::take_slots() {
  if (placeholders_.size() < slots_.size()) return std::nullopt;
  return std::exchange(are_slots_taken_, true) ? std::nullopt : std::optional(slots_);
}

void Mpirun::record_exit(pid_t pid, int wait_status) {
  if (pid != pid_) return;
  pid_ = 0;
  exit_description_ = concat(name_, " ", describe_exit(wait_status));
  loop_.post();
}

/// These paths are this host's, so they must not be in a variable that mpirun passes to the others.
void Mpirun::create_folders() {
  if (MpiFolders::create(folders_.session)) environment_["TMPDIR"] = folders_.session;
  if (!MpiFolders::create(folders_.shared_memory)) return;
  for (const char* component : {"btl_vader", "btl_sm", "osc_sm", "osc_rdma"}) {
    rank_defaults_[concat("OMPI_MCA_", component, "_backing_directory")] = folders_.shared_memory;
  }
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

/// Keeps only the variables that mpirun added or changed. Search paths are dropped, so that neither
/// a login shell's nor mpirun's folders get ahead of the user's.
MpiSlot Mpirun::added_by_mpirun(MpiSlot slot) const {
  std::erase_if(slot.environment, [&](const auto& entry) {
    const auto& [name, value] = entry;
    const auto ours = environment_.find(name);
    return ours != environment_.end() && (ours->second == value || name.ends_with("PATH"));
  });
  for (const auto& [name, value] : interfaces_.ranks) slot.environment[name] = value;
  for (const auto& entry : rank_defaults_) {
    if (!environment_.contains(entry.first)) slot.environment.insert(entry);
  }
  return slot;
}

bool Mpirun::await_exit(Duration limit) {
  for (Stopwatch stopwatch; stopwatch.elapsed() < limit; std::this_thread::sleep_for(2ms)) {
    drain(output_);
    if (::waitpid(pid_, nullptr, WNOHANG) != 0) return true;
  }
  return false;
}

}  // namespace roundel::launcher
