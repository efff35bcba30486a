#include "runtime/init/job.h"

#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "base/processors.h"
#include "net/bootstrap/mesh.h"
#include "runtime/init/transports.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

/// Polling only pays if it does not keep another rank from running.
Duration choose_spin(const std::vector<net::Introduction>& ranks) {
  const std::string kernel = net::Machine::current().kernel;
  std::set<int> processors;
  std::size_t rivals = 0;
  for (const net::Introduction& rank : ranks) {
    if (rank.machine.kernel != kernel) continue;
    processors.insert(rank.processors.begin(), rank.processors.end());
    ++rivals;
  }
  return processors.size() >= rivals ? 100us : 0us;
}

net::Introduction introduce(const net::Invitation& invitation, const Settings& settings,
                            const InitOptions& options) {
  std::vector<std::string> sets;
  for (std::vector<Rank> ranks : options.process_sets) {
    std::ranges::sort(ranks);
    sets.push_back(bracketed(ranks));
  }
  return {.host = invitation.host,
          .machine = net::Machine::current(),
          .processors = allowed_processors(),
          .terms = {
              {"the process sets", bracketed(sets)},
              {"the values of ROUNDEL_CPU_OPERATIONS", to_text(settings.plane)},
              {"the values of ROUNDEL_DETERMINISTIC", settings.deterministic ? "1" : "0"},
              {"the values of ROUNDEL_CACHE_CAPACITY", settings.cache_capacity == 0 ? "0" : "more"},
              {"the values of ROUNDEL_RELAY_RANKS", to_text(settings.relay_ranks)},
              {"the values of ROUNDEL_STAGING_BYTES", to_text(settings.staging_bytes)},
              {"the values of ROUNDEL_PEER_TIMEOUT", to_text(settings.peer_timeout.value_or(0s))}}};
}

/// Machines that have the same name, as containers may, become "name", "name#2" and so on.
Topology topology_of(const std::vector<net::Introduction>& ranks) {
  std::map<std::string, std::vector<net::Machine>> namesakes;
  std::vector<std::string> hosts;
  for (const net::Introduction& rank : ranks) {
    std::vector<net::Machine>& machines = namesakes[rank.host];
    const std::ptrdiff_t index = std::ranges::find(machines, rank.machine) - machines.begin();
    if (index == std::ssize(machines)) machines.push_back(rank.machine);
    hosts.push_back(index == 0 ? rank.host : concat(rank.host, "#", index + 1));
  }
  return Topology(std::move(hosts));
}

void check_terms(const std::vector<net::Introduction>& ranks, const Topology& topology) {
  for (const auto& [term, first_value] : ranks.front().terms) {
    std::vector<std::string> values;
    values.reserve(ranks.size());
    for (const net::Introduction& rank : ranks) values.push_back(rank.terms.at(term));
    if (std::ranges::count(values, first_value) == std::ssize(values)) continue;
    auto [account, dissenters] = topology.who_gave_what(ranks_below(topology.size()), values);
    throw Error(ErrorCode::invalid_argument, concat(term, " differ: ", account), dissenters);
  }
}

}  // namespace

Job join_job(const Environment& environment, const InitOptions& options, Heritage& heritage) {
  const Settings settings = Settings::from(environment);
  net::Invitation invitation = net::Invitation::from(environment);
  if (!options.members.empty()) invitation = invitation.narrowed(options.members);
  const Pulse pulse = [&] {
    if (options.interrupted && options.interrupted()) {
      throw Error(ErrorCode::interrupted, "interrupted");
    }
  };

  net::Attendance attendance{.invitation = invitation,
                             .introduction = introduce(invitation, settings, options),
                             .timeout = settings.start_timeout,
                             .pulse = pulse,
                             .generation = heritage.generation++};
  MpiStart mpi(environment, invitation, settings.start_timeout, heritage.mpi);
  if (invitation.address.empty() && invitation.size > 1) mpi.arrange_meeting(attendance, settings);
  net::Meeting meeting(std::move(attendance));

  // Every rank checks these for itself, so all fail alike.
  Job job{.invitation = invitation,
          .generation = heritage.generation - 1,
          .settings = settings,
          .topology = topology_of(meeting.ranks()),
          .sets = SetRegistry(invitation.size),
          .spin = choose_spin(meeting.ranks())};
  check_terms(meeting.ranks(), job.topology);
  for (const std::vector<Rank>& ranks : options.process_sets) {
    if (!job.sets.with_ranks(job.sets.normalize(ranks))) job.sets.add(ranks);
  }

  try {
    mpi.start(meeting);
    job.mpi_multithreaded = mpi.is_multithreaded();
    job.fabric = open_planes(meeting, job, mpi);
    job.parties = form_parties(job.topology, settings.relay_ranks);
    if (!job.parties.empty())
      job.links = net::connect_to_first(meeting, party_of(invitation.rank, job.parties));
    std::ranges::move(meeting.adjourn(), std::back_inserter(job.links));
  } catch (...) {
    meeting.fail(current_error());
    throw;
  }
  const Log log(settings.log, invitation.rank);
  log.info(concat("joined a job of ", invitation.size));
  if (settings.autotune && invitation.rank == kCoordinatorRank) {
    log.warning("there is nothing to autotune: Roundel has no cycle time and no fusion buffer");
  }
  return job;
}

}  // namespace roundel
