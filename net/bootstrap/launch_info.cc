#include "net/bootstrap/launch_info.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <climits>
#include <set>

#include "base/error.h"
#include "base/limits.h"
#include "net/bootstrap/slurm.h"
#include "net/machine.h"

namespace roundel::net {
namespace {

Variable required(const Environment& environment, std::string_view name) {
  if (auto variable = environment.find(name)) return *variable;
  throw invalid_argument(name, " is not set, although the launcher's other variables are");
}

/// The token need not be secret, because Unix sockets accept only the same user.
void use_unix_socket(LaunchInfo& launch_info, const std::string& job) {
  launch_info.address = concat("@roundel-", std::hash<std::string>()(job));
  if (launch_info.token.empty()) launch_info.token = job;
}

bool is_single_host(const Environment& environment, std::string_view local_size, Rank size) {
  return environment.text(local_size) == to_text(size);
}

/// On one host the rendezvous avoids MPI, because MPI_Init cannot name a missing rank.
void configure_for_mpirun(const Environment& environment, LaunchInfo& launch_info) {
  if (!is_single_host(environment, "OMPI_COMM_WORLD_LOCAL_SIZE", launch_info.size)) return;
  // The job's name is short and may repeat, but each mpirun has a unique temporary folder.
  use_unix_socket(launch_info, concat(required(environment, "PMIX_NAMESPACE").value,
                                      environment.text("PMIX_SERVER_TMPDIR")));
}

/// Between hosts, the Python package gets an address from PyTorch's store before it calls init.
void configure_for_torchrun(const Environment& environment, LaunchInfo& launch_info) {
  if (!is_single_host(environment, "LOCAL_WORLD_SIZE", launch_info.size)) return;
  use_unix_socket(launch_info, concat("torchrun ", environment.text("MASTER_PORT"), " ",
                                      environment.text("TORCHELASTIC_RUN_ID"), " ",
                                      environment.text("TORCHELASTIC_RESTART_COUNT")));
}

/// MPICH and Intel MPI give each rank a socket to its host's proxy, whose pid identifies the job.
void configure_for_hydra(const Environment& environment, LaunchInfo& launch_info) {
  const auto socket = environment.find("PMI_FD");
  if (!socket || !is_single_host(environment, "MPI_LOCALNRANKS", launch_info.size)) return;
  ucred proxy{};
  socklen_t size = sizeof(proxy);
  const auto descriptor = static_cast<int>(socket->integer(0, INT_MAX));
  if (::getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &proxy, &size) != 0) return;
  use_unix_socket(launch_info, concat("hydra ", proxy.pid));
}

void configure_for_srun(const Environment& environment, LaunchInfo& launch_info) {
  const std::string step = concat(required(environment, "SLURM_JOB_ID").value, ".",
                                  required(environment, "SLURM_STEP_ID").value);
  if (environment.text("SLURM_STEP_NUM_NODES") == "1") {
    return use_unix_socket(launch_info, concat("srun ", step));
  }
  launch_info.address = slurm_address(environment, step);
  if (launch_info.token.empty()) launch_info.token = concat(user_key(environment), step);
}

struct Launcher {
  std::string_view name;
  std::string_view rank;
  std::string_view size;
  /// A variable that only this launcher sets. An entry without one matches only a size above 1.
  std::string_view marker;
  /// Sets the rendezvous address and the token, if the launcher's variables allow.
  void (*configure)(const Environment&, LaunchInfo&) = nullptr;
};

/// Launchers can be nested. The one most likely to be innermost comes first.
constexpr auto kLaunchers = std::to_array<Launcher>({
    {"roundelrun", "ROUNDEL_RANK", "ROUNDEL_SIZE", kAddressVariable},
    {"torchrun", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", &configure_for_torchrun},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE",
     &configure_for_mpirun},
    {"an MPI other than Open MPI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", &configure_for_hydra},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", &configure_for_srun},
    {"a launcher for PyTorch", "RANK", "WORLD_SIZE", "", &configure_for_torchrun},
    {"an MPI other than Open MPI", "PMI_RANK", "PMI_SIZE", ""},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ""},
    {"horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE", ""},
    {"a launcher of your own", "ROUNDEL_RANK", "ROUNDEL_SIZE", ""},
});

const Launcher* find_launcher(const Environment& environment) {
  const auto has_several = [&](const Launcher& launcher) {
    return environment.find(launcher.size) && environment.text(launcher.size) != "1";
  };
  const Launcher* single_process = nullptr;
  for (const Launcher& launcher : kLaunchers) {
    if (!environment.find(launcher.rank) || !environment.find(launcher.size)) continue;
    if (!launcher.marker.empty() && !environment.find(launcher.marker)) continue;
    // A launcher with a single process may have started another launcher, which then takes
    // precedence. srun does not, because it is usually the outer one.
    if (has_several(launcher) && (single_process == nullptr || launcher.name != "srun")) {
      return &launcher;
    }
    if (single_process == nullptr && !launcher.marker.empty()) single_process = &launcher;
  }
  if (single_process != nullptr) return single_process;
  // If a size is set without its rank, return that launcher so that the error names its variable.
  const auto* const found = std::ranges::find_if(kLaunchers, has_several);
  return found != kLaunchers.end() ? found : nullptr;
}

/// Some launchers, such as those based on PMIx alone, give a rank but no size. RANK and
/// SLURM_PROCID prove nothing, since programs and batch scripts have them too.
void check_is_alone(const Environment& environment) {
  // MPI_Init in a process without a launcher sets PMIX_RANK.
  if (environment.find("ROUNDEL_SIZE") || environment.text("OMPI_MCA_ess") == "singleton") return;
  const bool has_size = std::ranges::any_of(kLaunchers, [&](const Launcher& launcher) {
    return environment.find(launcher.rank) && environment.find(launcher.size);
  });
  for (const char* name :
       {"ROUNDEL_RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"}) {
    const auto rank = environment.find(name);
    if (!rank || (has_size && rank->value == "0")) continue;
    throw invalid_argument(name, " is ", rank->value,
                           ", but no variable gives the size of that job. Start the job with "
                           "roundelrun, mpirun or srun, or set ROUNDEL_RANK and ROUNDEL_SIZE. To "
                           "run this process alone, set ROUNDEL_SIZE=1");
  }
}

MpiLauncher find_mpi(const Environment& environment, const Launcher& launcher) {
  if (launcher.rank == "PMI_RANK") return MpiLauncher::other;
  // If MPI's numbers differ, MPI belongs to an outer launcher and counts other processes.
  const auto agrees = [&](std::string_view theirs, std::string_view ours) {
    return environment.text(theirs) == environment.text(ours);
  };
  const bool has_mpi = agrees("PMIX_RANK", launcher.rank) &&
                       (launcher.name == "srun" || agrees("OMPI_COMM_WORLD_SIZE", launcher.size));
  return has_mpi ? MpiLauncher::open_mpi : MpiLauncher::none;
}

}  // namespace

LaunchInfo LaunchInfo::from(const Environment& environment) {
  LaunchInfo launch_info{.host = host_name(), .launcher_ranks = {0}};
  const Launcher* const launcher = find_launcher(environment);
  if (launcher == nullptr) {
    check_is_alone(environment);
    return launch_info;
  }

  const std::int64_t size = required(environment, launcher->size).integer(1, limits::kRanks);
  launch_info.size = static_cast<Rank>(size);
  launch_info.rank = static_cast<Rank>(required(environment, launcher->rank).integer(0, size - 1));
  launch_info.launcher_ranks = ranks_below(launch_info.size);
  launch_info.mpi = find_mpi(environment, *launcher);
  launch_info.token = environment.text(kTokenVariable);
  if (launcher == &kLaunchers.front()) {
    launch_info.agent = environment.text(kAgentVariable);
    if (const auto host = environment.find("ROUNDEL_HOSTNAME")) launch_info.host = host->value;
    if (const auto cancel_fd = environment.find("ROUNDEL_RECALL")) {
      launch_info.cancel_fd = static_cast<int>(cancel_fd->integer(0, INT_MAX));
    }
  }

  if (const auto address = environment.find(kAddressVariable)) {
    launch_info.address = address->value;
    launch_info.token = required(environment, kTokenVariable).value;
  } else if (launcher->configure != nullptr) {
    launcher->configure(environment, launch_info);
  }
  if (launch_info.address.empty() && size > 1 && launch_info.mpi != MpiLauncher::open_mpi) {
    throw invalid_argument(launcher->size, " is ", size, ", so this process seems to come from ",
                           launcher->name,
                           ", which does not say where the ranks can meet. Start the ",
                           "job with roundelrun, or give all ranks ", kAddressVariable,
                           "=<rank 0's host>:<a free port> and the same secret ", kTokenVariable);
  }
  return launch_info;
}

LaunchInfo LaunchInfo::narrowed(const std::vector<Rank>& members) const {
  if (members == launcher_ranks) return *this;
  const std::set<Rank> distinct(members.begin(), members.end());
  if (!distinct.contains(rank) || distinct.size() != members.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= size) {
    throw invalid_argument("a job cannot be made of the ranks ", bracketed(members),
                           ": they must differ, be below ", size, ", and include this one, ", rank);
  }
  LaunchInfo subset = *this;
  subset.rank = static_cast<Rank>(std::ranges::find(members, rank) - members.begin());
  subset.size = static_cast<Rank>(members.size());
  subset.launcher_ranks = members;
  if (address.starts_with('@')) {
    subset.address += concat("-", std::hash<std::string>()(bracketed(members)));
  } else if (mpi == MpiLauncher::open_mpi || subset.size == 1) {
    subset.address.clear();
  } else {
    throw invalid_argument("on several hosts, a job of only some ranks needs Open MPI. Start it ",
                           "with `roundelrun --mpi`, or use a process set");
  }
  return subset;
}

}  // namespace roundel::net
