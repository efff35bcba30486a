#include "launcher/job/supervisor.h"

#include <algorithm>
#include <set>

#include "process_sets/topology.h"

namespace roundel::launcher {
namespace {

Topology topology_of(const Plan& plan) {
  Hosts hosts;
  for (const Station& station : plan.stations) hosts.push_back(station.host);
  return Topology(host_of_each_rank(hosts));
}

class Supervisor : NonMovable {
 public:
  Supervisor(const Command& command, const Plan& plan)
      : command_(command), plan_(plan), topology_(topology_of(plan)), workers_(command) {
    for (const Station& station : plan.stations) {
      const std::string host = station.host.name();
      unstarted_.insert(station.agent);
      mpi_lines_.emplace(station.agent, workers_.tagger(concat("[", host, "]<mpi>:")));
      for (Rank slot = 0; slot < station.host.slots; ++slot) workers_.enlist(station.agent, host);
    }
  }

  int run() {
    for (const Station& station : plan_.stations)
      command_.agents.send(station.agent, station.start);
    while (!workers_.is_idle()) {
      for (const AgentPool::News& news : workers_.listen()) {
        std::visit([&](const auto& event) { hear(news.agent, event); }, news.event);
      }
      workers_.attend();
      check_start();
      check_for_frozen();
    }
    return workers_.finish({.cause = root_cause_.finding(),
                            .transports = plan_.transports,
                            .members = ranks_below(topology_.size())});
  }

 private:
  /// The answers of the muster do not come again.
  void hear(std::size_t /*agent*/, const auto& /*answer*/) {}
  void hear(std::size_t /*agent*/, const Blame& complaint) { root_cause_.hear(complaint); }
  void hear(std::size_t agent, Started /*started*/) { unstarted_.erase(agent); }

  void hear(std::size_t /*agent*/, const Daemon& daemon) {
    const auto station = std::ranges::find_if(plan_.stations, [&](const Station& each) {
      return each.ready.host_name == daemon.host_name;
    });
    if (station != plan_.stations.end()) return command_.agents.send(station->agent, daemon);
    workers_.stop(
        {concat("mpirun wants the host ", daemon.host_name, ", which is not in the job")});
  }

  void hear(std::size_t agent, const MpiNews& news) {
    // After a fault, mpirun only has its own guess at the cause to add.
    if (workers_.is_sound()) mpi_lines_.at(agent).feed(news.bytes);
    if (news.fate.empty()) return;
    if (mpi_fate_.empty()) mpi_fate_ = concat(" after ", news.fate, " on ", name_of(agent));
    if (unstarted_.empty()) return;
    workers_.stop({concat("host ", name_of(agent), ": ", news.fate,
                          " before the ranks had started. --gloo does without Open MPI")});
  }

  void hear(std::size_t /*agent*/, Change change) {
    if (!workers_.note(change) || workers_.is_stopping()) return;
    if (change.wait_status == 0) return root_cause_.record_success(change.rank);
    fail(change.rank,
         concat(topology_.name(change.rank), " ", workers_.fate(change.rank, mpi_fate_)));
  }

  void hear(std::size_t agent, const Trouble& trouble) {
    const bool had_started = unstarted_.erase(agent) == 0;
    const std::vector<Rank> lost = workers_.write_off(agent);
    for (const Rank rank : lost) {
      const std::string loss = had_started ? " is lost, and with it " + topology_.name(lost) : "";
      fail(rank, concat("host ", name_of(agent), loss, ": ", trouble.message));
    }
  }

  [[nodiscard]] std::string name_of(std::size_t agent) const {
    return command_.options.hosts[agent].name();
  }

  void fail(Rank rank, const std::string& account) {
    root_cause_.record_failure(rank, account);
    workers_.fail();
  }

  void check_start() {
    if (unstarted_.empty()) return;
    const bool uses_mpi = plan_.stations.front().start.use_mpi;
    const Timeout limit = command_.settings.start_timeout;
    if (limit && workers_.now() >= *limit) {
      workers_.stop(
          {concat("host ", name_of(*unstarted_.rbegin()), ": its ranks did not start within ",
                  *limit, uses_mpi ? ". They wait for mpirun; --gloo does without it" : "")});
    }
    if (!uses_mpi || !workers_.is_stopping()) return;
    // Their ranks wait for mpirun, and may never come to exist.
    for (const std::size_t agent : unstarted_) workers_.write_off(agent);
  }

  /// Ranks that have left the job, or not joined it yet, cannot tell that another has stopped, and
  /// may wait for it in MPI.
  void check_for_frozen() {
    for (const Rank rank : workers_.frozen()) {
      workers_.stop({concat(topology_.name(rank), " froze: it has been stopped for ",
                            workers_.frozen_after().value_or(Duration())),
                     rank});
    }
  }

  const Command& command_;
  const Plan& plan_;
  Topology topology_;
  WorkerGroup workers_;
  RootCauseFinder root_cause_;

  std::map<std::size_t, LineTagger> mpi_lines_;
  /// Open MPI ends ranks without a word when it loses its daemon.
  std::string mpi_fate_;
  std::set<std::size_t> unstarted_;
};

}  // namespace

int supervise(const Command& command, const Plan& plan) {
  return Supervisor(command, plan).run();
}

}  // namespace roundel::launcher
