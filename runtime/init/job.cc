#include "runtime/init/job.h"

#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "base/process_limits.h"
#include "net/bootstrap/mesh.h"
#include "net/bootstrap/peer_failures.h"
#include "runtime/init/transports.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

/// For each rank, whether the ranks that share its kernel may together use as many CPUs as they
/// are.
std::vector<std::string> have_enough_processors(const std::vector<net::PeerInfo>& ranks) {
  struct Kernel {
    std::set<int> processors;
    std::size_t ranks = 0;
  };
  std::map<std::string_view, Kernel> kernels;
  for (const net::PeerInfo& rank : ranks) {
    Kernel& kernel = kernels[rank.machine.kernel];
    kernel.processors.insert(rank.processors.begin(), rank.processors.end());
    ++kernel.ranks;
  }
  std::vector<std::string> answers;
  for (const net::PeerInfo& rank : ranks) {
    const Kernel& kernel = kernels.at(rank.machine.kernel);
    answers.emplace_back(kernel.processors.size() >= kernel.ranks ? "yes" : "no");
  }
  return answers;
}

/// A collective. Spinning helps only if every rank can have a CPU of its own. Under a smaller
/// quota, it would use up the time that the ranks need for their work.
Duration choose_spin(net::Bootstrap& bootstrap, const Topology& topology) {
  const bool has_processors = bootstrap.scatter(have_enough_processors(bootstrap.peers())) == "yes";
  const Rank local_size = topology.place(bootstrap.launch_info().rank).local_size;
  return has_processors && cpu_quota() >= local_size ? 100us : 0us;
}

/// Rank 0 has a connection to every rank, and any rank may come to have a data connection to each.
void reserve_open_files(const net::LaunchInfo& launch_info) {
  constexpr std::size_t kUsualLimit = 1024;
  constexpr std::size_t kOtherFiles = 64;
  const auto size = static_cast<std::size_t>(launch_info.size);
  const std::size_t limit = raise_open_file_limit(kUsualLimit + 2 * size);
  if (launch_info.rank != kCoordinatorRank || limit >= size + kOtherFiles) return;
  throw Error(ErrorCode::system,
              concat("rank 0 of ", size, " needs at least ", size + kOtherFiles,
                     " open files, but its hard limit is ", limit, ". Raise it with `ulimit -Hn`"));
}

net::PeerInfo own_peer_info(const net::LaunchInfo& launch_info, const Settings& settings,
                            const InitOptions& options) {
  std::vector<std::string> sets;
  for (std::vector<Rank> ranks : options.process_sets) {
    std::ranges::sort(ranks);
    sets.push_back(bracketed(ranks));
  }
  return {.host = launch_info.host,
          .machine = net::Machine::current(),
          .processors = allowed_processors(),
          .terms = {
              {"the process sets", bracketed(sets)},
              {"the values of ROUNDEL_CPU_OPERATIONS", to_text(settings.transport)},
              {"the values of ROUNDEL_DETERMINISTIC", settings.deterministic ? "1" : "0"},
              {"the values of ROUNDEL_CACHE_CAPACITY", settings.cache_capacity == 0 ? "0" : "more"},
              {"the values of ROUNDEL_REPLICA_CHECK", to_text(settings.replica_check)},
              {"the values of ROUNDEL_FINITE_CHECK", to_text(settings.finite_check)},
              {"the values of ROUNDEL_RELAY_RANKS", to_text(settings.relay_ranks)},
              {"the values of ROUNDEL_STAGING_BYTES", to_text(settings.staging_bytes)},
              {"the values of ROUNDEL_PEER_TIMEOUT", to_text(settings.peer_timeout.value_or(0s))}}};
}

/// Only rank 0 has `ranks`. The others get its error.
void check_settings_agree(const std::vector<net::PeerInfo>& ranks, const Topology& topology) {
  if (ranks.empty()) return;
  for (const auto& [setting, first_value] : ranks.front().terms) {
    std::vector<std::string> values;
    values.reserve(ranks.size());
    for (const net::PeerInfo& rank : ranks) values.push_back(rank.terms.at(setting));
    if (std::ranges::count(values, first_value) == std::ssize(values)) continue;
    auto [description, differing_ranks] =
        topology.describe_mismatch(ranks_below(topology.size()), values);
    throw Error(ErrorCode::invalid_argument, concat(setting, " differ: ", description),
                differing_ranks);
  }
}

Job connect_job(const Environment& environment, const Settings& settings,
                const net::LaunchInfo& launch_info, const InitOptions& options,
                ProcessState& process_state) {
  const WaitCallback on_wait = [&] {
    if (options.interrupted && options.interrupted()) {
      throw Error(ErrorCode::interrupted, "interrupted");
    }
  };

  net::RendezvousOptions rendezvous{.launch_info = launch_info,
                                    .own_info = own_peer_info(launch_info, settings, options),
                                    .interfaces = settings.interfaces,
                                    .timeout = settings.start_timeout,
                                    .on_wait = on_wait,
                                    .generation = process_state.generation++};
  MpiStart mpi(environment, launch_info, settings, process_state.mpi);
  if (launch_info.address.empty() && launch_info.size > 1) {
    mpi.set_up_rendezvous(rendezvous);
  }
  net::Bootstrap bootstrap(std::move(rendezvous));

  Job job{.launch_info = launch_info,
          .generation = process_state.generation - 1,
          .settings = settings,
          .topology = Topology(bootstrap.hosts()),
          .sets = SetRegistry(launch_info.size)};
  try {
    check_settings_agree(bootstrap.peers(), job.topology);
    job.spin = choose_spin(bootstrap, job.topology);
  } catch (...) {
    bootstrap.fail(current_error());
    throw;
  }
  // The ranks have the same sets, so if one is invalid, each rank throws the same error.
  for (const std::vector<Rank>& ranks : options.process_sets) {
    if (!job.sets.with_ranks(job.sets.normalize(ranks))) job.sets.add(ranks);
  }

  try {
    mpi.start(bootstrap);
    job.mpi_multithreaded = mpi.is_multithreaded();
    job.fabric = open_transports(bootstrap, job, mpi);
    job.relay_groups = form_relay_groups(job.topology, settings.relay_ranks);
    if (!job.relay_groups.empty()) {
      job.links =
          net::connect_to_leader(bootstrap, relay_group_of(launch_info.rank, job.relay_groups));
    }
    std::ranges::move(bootstrap.finish(), std::back_inserter(job.links));
  } catch (...) {
    bootstrap.fail(current_error());
    throw;
  }
  const Log log(settings.log, launch_info.rank);
  log.info(concat("joined a job of ", launch_info.size));
  if (settings.autotune && launch_info.rank == kCoordinatorRank) {
    log.warning("there is nothing to autotune: Roundel has no cycle time and no fusion buffer");
  }
  return job;
}

}  // namespace

Job join_job(const Environment& environment, const InitOptions& options,
             ProcessState& process_state) {
  const Settings settings = Settings::from(environment);
  net::LaunchInfo launch_info = net::LaunchInfo::from(environment);
  if (!options.members.empty()) launch_info = launch_info.narrowed(options.members);
  reserve_open_files(launch_info);
  if (process_state.generation > 0) net::withdraw_peer_failure(launch_info);
  try {
    return connect_job(environment, settings, launch_info, options, process_state);
  } catch (const Error& error) {
    // All ranks get the error of the one that failed, and any of them may exit first.
    const std::vector<Rank>& blamed = error.ranks();
    if (!blamed.empty() && std::ranges::count(blamed, launch_info.rank) == 0) {
      net::report_peer_failure(launch_info, blamed.front(), error.about("init", "").what());
    }
    throw;
  }
}

}  // namespace roundel
