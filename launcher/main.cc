// roundelrun. This process receives the shell's signals and makes every decision. The ranks run
// under one agent on each host, so that either side can clean up if the other is killed.

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <filesystem>

#include "base/process_limits.h"
#include "launcher/agent/agent.h"
#include "launcher/agent/mpi_placeholders.h"
#include "launcher/agent/torch_backend.h"
#include "launcher/cli/text_file.h"
#include "launcher/elastic/driver.h"
#include "launcher/job/doctor.h"
#include "launcher/job/inspection.h"
#include "launcher/job/supervisor.h"
#include "launcher/membership_service.h"
#include "net/authentication.h"
#include "process_sets/topology.h"

namespace roundel::launcher {
namespace {

void print(std::string_view lines) {
  write_all(STDERR_FILENO, concat("roundelrun: ", replaced(lines, "\n", "\nroundelrun: "), "\n"));
}

/// Variables of this host, this login or an enclosing job reach only local ranks, by inheritance.
bool is_host_specific(std::string_view name) {
  return name == "HOSTNAME" || name == "OLDPWD" || name == "HOROVOD_SECRET_KEY" ||
         name.starts_with("SSH_") || name.starts_with("OMPI_COMM_WORLD_") ||
         name.starts_with("PMIX_") || name.ends_with("CUDA_VISIBLE_DEVICES");
}

JobSpec make_job_spec(const Options& options) {
  JobSpec spec{.token = net::random_token(),
               .socket_prefix = "@roundel-" + net::random_token(),
               .directory = std::filesystem::current_path(),
               .command = options.command,
               .environment = options.variables,
               .is_elastic = options.elastic.has_value()};
  const Environment own = Environment::current();
  for (const auto& entry : own.values()) {
    if (!is_host_specific(entry.first)) spec.environment.insert(entry);
  }
  spec.environment.emplace("PYTHONUNBUFFERED", "1");
  if (!options.task_folder.empty()) spec.task = read_file(options.task_folder + "/task");
  return spec;
}

/// Whether the options allow MPI, so that the agents should look for it.
bool may_use_mpi(const Options& options, const Settings& settings) {
  const bool is_default = settings.transport == TransportKind::automatic &&
                          (options.hosts.size() > 1 || !options.mpirun_arguments.empty());
  return options.use_mpi.value_or(settings.transport == TransportKind::mpi || is_default);
}

void check_transports(const Options& options, const Settings& settings) {
  if (settings.transport == TransportKind::mpi && options.use_mpi == false) {
    throw invalid_argument("ROUNDEL_CPU_OPERATIONS is mpi, which --gloo rules out");
  }
  if (options.elastic && options.use_mpi.value_or(settings.transport == TransportKind::mpi)) {
    throw invalid_argument("an elastic job cannot use MPI, which only starts once in a process");
  }
  if (settings.transport == TransportKind::shm && options.hosts.size() != 1) {
    throw invalid_argument("ROUNDEL_CPU_OPERATIONS is shm, but the job is on several hosts");
  }
}

void check_torch_backend(const Options& options, const Environment& environment) {
  if (options.elastic && environment.find(kTorchBackendVariable)) {
    throw invalid_argument("the program of an elastic job must name Roundel's back end itself, so ",
                           "--torch-backend and ", kTorchBackendVariable, " cannot take effect");
  }
}

void print_placement(const Options& options) {
  std::vector<std::string> hosts = host_of_each_rank(options.hosts);
  if (hosts.empty()) write_all(STDOUT_FILENO, "the discovery script will name the hosts\n");
  if (options.elastic) {
    hosts.resize(std::min(hosts.size(), static_cast<std::size_t>(options.elastic->max_workers)));
  }
  const Topology topology(std::move(hosts));
  for (Rank rank = 0; rank < topology.size(); ++rank) {
    const Placement place = topology.place(rank);
    write_all(STDOUT_FILENO, concat("rank ", rank, ": host ", topology.host(rank), ", local rank ",
                                    place.local_rank, " of ", place.local_size, ", cross rank ",
                                    place.cross_rank, " of ", place.cross_size, "\n"));
  }
}

void warn_of_unused_mpi_arguments(const Options& options) {
  if (options.mpirun_arguments.empty()) return;
  print(concat("without mpirun, these have no effect: ", join(options.mpirun_arguments, " ")));
}

void prepare_process() {
  // Fill any closed standard stream, or a pipe would get its number and be mistaken for it.
  for (File spare; (spare = File(::open("/dev/null", O_RDWR))) && spare.get() <= STDERR_FILENO;) {
    (void)spare.release();
  }
  // The launcher has several descriptors for each rank, and the usual soft limit is 1024.
  raise_open_file_limit(4 * limits::kRanks);
}

/// A job that fails to start also gets a summary.
int report_start_failure(JobFiles& files, std::string cause, int exit_status) {
  print(cause);
  files.summarize({.exit_status = exit_status, .cause = Cause{std::move(cause)}});
  return exit_status;
}

int run_job(const Options& options, const Settings& settings, const JobSpec& spec) {
  JobFiles files(options);
  (void)std::signal(SIGPIPE, SIG_IGN);
  become_subreaper();
  // Under `roundel.run`, end the job if the calling process dies, as it alone wants the results.
  if (!options.task_folder.empty()) ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  net::EventLoop loop;
  Signals signals(loop, {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT});
  try {
    // Longer than the peer timeout, so that ranks get their own errors first.
    AgentPool agents(loop, options, spec,
                     net::extended(settings.peer_timeout, std::chrono::seconds(2)));
    const JobContext context{loop, options, settings, agents, signals, files};
    if (options.elastic) {
      warn_of_unused_mpi_arguments(options);
      return run_elastic_job(context, *options.elastic, spec);
    }

    for (const Host& host : options.hosts) agents.add(host);
    const Plan plan = probe_hosts(context, spec);
    if (plan.hosts.size() > 1 || options.verbose) print("data goes through " + plan.transports);
    const std::vector<std::string>& mpirun = plan.hosts.front().start.mpirun;
    if (options.verbose && !mpirun.empty()) {
      print(concat("the first host runs ", join(mpirun, " ")));
    }
    if (mpirun.empty()) warn_of_unused_mpi_arguments(options);
    return supervise(context, plan);
  } catch (const Interruption& interruption) {
    return report_start_failure(files, "the job was stopped by " + signal_name(interruption.signal),
                                128 + interruption.signal);
  } catch (const Error& error) {
    return report_start_failure(files, error.what(), kExitFailure);
  }
}

int run_membership(const std::vector<std::string>& words) {
  const auto parsed = parse_options(words);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  const auto& options = std::get<Options>(parsed);
  if (!options.elastic) throw invalid_argument(kMembershipFlag, " needs --min-np");
  serve_membership(*options.elastic, Settings::from(Environment(options.variables)).start_timeout);
  return 0;
}

int run(const std::vector<std::string>& words) {
  prepare_process();
  const std::string_view role = words.empty() ? std::string_view() : words.front();
  if (role == kAgentFlag) {
    return run_agent(File(STDIN_FILENO), File(STDOUT_FILENO), /*is_local=*/false);
  }
  if (role == kRankPlaceholderFlag) return run_rank_placeholder();
  if (role == kShellPlaceholderFlag) return run_shell_placeholder(std::span(words).subspan(1));
  if (role == kMembershipFlag) return run_membership({words.begin() + 1, words.end()});

  const auto parsed = parse_options(words);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  const auto& options = std::get<Options>(parsed);
  if (options.inspect)
    return write_all(STDOUT_FILENO, inspect_job(*options.inspect)) ? 0 : kExitFailure;
  JobSpec spec = make_job_spec(options);
  const Environment environment(spec.environment);
  const Settings settings = Settings::from(environment);
  check_transports(options, settings);
  check_torch_backend(options, environment);
  spec.may_use_mpi = !options.elastic && may_use_mpi(options, settings);

  for (const std::string& warning : options.warnings) print(warning);
  if (options.doctor) become_doctor(options);
  if (!options.dry_run) return run_job(options, settings, spec);
  print_placement(options);
  return 0;
}

}  // namespace
}  // namespace roundel::launcher

int main(int argc, char** argv) try {
  return roundel::launcher::run({argv + 1, argv + argc});
} catch (...) {
  using namespace roundel;
  const Error error = current_error();
  launcher::print(error.what());
  return error.code() == ErrorCode::invalid_argument ? launcher::kExitUsage
                                                     : launcher::kExitFailure;
}
