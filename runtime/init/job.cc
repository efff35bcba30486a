#include "runtime/init/job.h"

#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "base/thread.h"
#include "net/bootstrap/mesh.h"
#include "runtime/init/transports.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

/// Spinning helps only if every rank on this machine can have a CPU of its own.
Duration choose_spin(const std::vector<net::PeerInfo>& ranks) {
  const std::string kernel = net::Machine::current().kernel;
  std::set<int> processors;
  std::size_t ranks_on_kernel = 0;
  for (const net::PeerInfo& rank : ranks) {
    if (rank.machine.kernel != kernel) continue;
    processors.insert(rank.processors.begin(), rank.processors.end());
    ++ranks_on_kernel;
  }
  return processors.size() >= ranks_on_kernel ? 100us : 0us;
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
              {"the values of ROUNDEL_RELAY_RANKS", to_text(settings.relay_ranks)},
              {"the values of ROUNDEL_STAGING_BYTES", to_text(settings.staging_bytes)},
              {"the values of ROUNDEL_PEER_TIMEOUT", to_text(settings.peer_timeout.value_or(0s))}}};
}

/// Distinct machines with the same name, such as containers, become "name", "name#2" and so on.
Topology topology_of(const std::vector<net::PeerInfo>& ranks) {
  std::map<std::string, std::vector<net::Machine>> machines_by_name;
  std::vector<std::string> hosts;
  for (const net::PeerInfo& rank : ranks) {
    std::vector<net::Machine>& machines = machines_by_name[rank.host];
    const std::ptrdiff_t index = std::ranges::find(machines, rank.machine) - machines.begin();
    if (index == std::ssize(machines)) machines.push_back(rank.machine);
    hosts.push_back(index == 0 ? rank.host : concat(rank.host, "#", index + 1));
  }
  return Topology(std::move(hosts));
}

void check_settings_agree(const std::vector<net::PeerInfo>& ranks, const Topology& topology) {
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

}  // namespace

Job join_job(const Environment& environment, const InitOptions& options,
             ProcessState& process_state) {
  const Settings settings = Settings::from(environment);
  net::LaunchInfo launch_info = net::LaunchInfo::from(environment);
  if (!options.members.empty()) launch_info = launch_info.narrowed(options.members);
  const WaitCallback on_wait = [&] {
    if (options.interrupted && options.interrupted()) {
      throw Error(ErrorCode::interrupted, "interrupted");
    }
  };

  net::RendezvousOptions rendezvous{.launch_info = launch_info,
                                    .own_info = own_peer_info(launch_info, settings, options),
                                    .timeout = settings.start_timeout,
                                    .on_wait = on_wait,
                                    .generation = process_state.generation++};
  MpiStart mpi(environment, launch_info, settings.start_timeout, process_state.mpi);
  if (launch_info.address.empty() && launch_info.size > 1) {
    mpi.set_up_rendezvous(rendezvous, settings);
  }
  net::Bootstrap bootstrap(std::move(rendezvous));

  // Every rank runs these checks on the same data, so no error needs to be sent.
  Job job{.launch_info = launch_info,
          .generation = process_state.generation - 1,
          .settings = settings,
          .topology = topology_of(bootstrap.ranks()),
          .sets = SetRegistry(launch_info.size),
          .spin = choose_spin(bootstrap.ranks())};
  check_settings_agree(bootstrap.ranks(), job.topology);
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

}  // namespace roundel
