#include "launcher/job/supervisor.h"

#include <algorithm>
#include <map>
#include <set>

namespace roundel::launcher {
namespace {

/// Works out why a job failed. The first rank to exit may only have lost a peer, so this follows
/// the peer failure reports back to a rank that reported none.
class RootCauseFinder {
 public:
  void record_peer_failure(const net::PeerFailure& report) {
    if (report.message.empty()) {
      reports_.erase(report.from);
    } else {
      reports_.try_emplace(report.from, Report{report, arrivals_++});
    }
  }
  /// Both are only for ranks that exited before the launcher began to stop the job.
  void record_success(Rank rank) { exits_.try_emplace(rank); }
  void record_failure(Rank rank, const std::string& description) {
    exits_.try_emplace(rank, description);
    if (!first_failure_) first_failure_ = rank;
  }

  /// Nothing if no rank has failed.
  [[nodiscard]] std::optional<Cause> result() const {
    if (!first_failure_) return std::nullopt;
    Rank rank = *first_failure_;
    for (std::vector<Rank> path; reports_.contains(rank) && reports_.at(rank).about != rank;) {
      if (const auto cycle = std::ranges::find(path, rank); cycle != path.end()) {
        // The later reports only say that the rank which made the first has left.
        const auto arrival = [this](Rank each) { return reports_.at(each).arrival; };
        return cause_in(reports_.at(*std::ranges::min_element(cycle, path.end(), {}, arrival)));
      }
      path.push_back(rank);
      const Report& report = reports_.at(rank);
      // The peer froze, or exited early with success. Only the report's message says which.
      if (!has_failed(report.about) && !reports_.contains(report.about)) return cause_in(report);
      rank = report.about;
    }
    if (!has_failed(rank)) rank = *first_failure_;
    return Cause{exits_.at(rank), rank};
  }

 private:
  struct Report : net::PeerFailure {
    std::size_t arrival = 0;
  };

  [[nodiscard]] Cause cause_in(const Report& report) const {
    const bool has_succeeded = exits_.contains(report.about) && !has_failed(report.about);
    const std::string exit_note =
        has_succeeded ? concat("; rank ", report.about, " exited with status 0") : "";
    return {concat(report.message, " (reported by rank ", report.from, exit_note, ")"),
            report.about};
  }

  [[nodiscard]] bool has_failed(Rank rank) const {
    return exits_.contains(rank) && !exits_.at(rank).empty();
  }

  std::map<Rank, Report> reports_;
  std::size_t arrivals_ = 0;
  /// How each rank ended, or an empty string for success.
  std::map<Rank, std::string> exits_;
  std::optional<Rank> first_failure_;
};

class Supervisor : NonMovable {
 public:
  Supervisor(const JobContext& context, const Plan& plan)
      : context_(context), plan_(plan), topology_(topology_of(plan.hosts)), workers_(context) {
    for (const HostPlan& node : plan.hosts) {
      const std::string host = node.host.name();
      unstarted_.insert(node.agent);
      mpi_lines_.emplace(node.agent, workers_.tagger(concat("[", host, "]<mpi>:")));
      for (Rank slot = 0; slot < node.host.slots; ++slot) workers_.add(node.agent, host);
    }
  }

  int run() {
    for (const HostPlan& node : plan_.hosts) context_.agents.send(node.agent, node.start);
    while (!workers_.is_idle()) {
      for (const AgentEvent& received : workers_.wait_for_events()) {
        std::visit([&](const auto& event) { handle(received.agent, event); }, received.event);
      }
      workers_.advance();
      check_start();
      check_for_frozen();
    }
    return workers_.finish({.cause = root_cause_.result(),
                            .transports = plan_.transports,
                            .members = ranks_below(topology_.size())});
  }

 private:
  /// Ignores the events that only `probe_hosts` and elastic jobs get.
  void handle(std::size_t /*agent*/, const auto& /*event*/) {}
  void handle(std::size_t /*agent*/, const net::PeerFailure& report) {
    root_cause_.record_peer_failure(report);
  }
  void handle(std::size_t agent, Started /*started*/) { unstarted_.erase(agent); }

  void handle(std::size_t /*agent*/, const StartDaemon& daemon) {
    const auto node = std::ranges::find_if(
        plan_.hosts, [&](const HostPlan& each) { return each.info.host_name == daemon.host_name; });
    if (node != plan_.hosts.end()) return context_.agents.send(node->agent, daemon);
    workers_.stop(
        {concat("mpirun wants the host ", daemon.host_name, ", which is not in the job")});
  }

  void handle(std::size_t agent, const MpiOutput& output) {
    // After a failure, mpirun's output would only add a competing guess at the cause.
    if (workers_.is_healthy()) mpi_lines_.at(agent).feed(output.bytes);
    if (output.exit_description.empty()) return;
    if (mpi_exit_.empty()) {
      mpi_exit_ = concat(" after ", output.exit_description, " on ", name_of(agent));
    }
    if (unstarted_.empty()) return;
    workers_.stop({concat("host ", name_of(agent), ": ", output.exit_description,
                          " before the ranks had started. --gloo does without Open MPI")});
  }

  void handle(std::size_t /*agent*/, StatusChange change) {
    if (!workers_.record_status(change) || workers_.is_stopping()) return;
    if (change.wait_status == 0) return root_cause_.record_success(change.rank);
    fail(change.rank,
         concat(topology_.name(change.rank), " ", workers_.describe_end(change.rank, mpi_exit_)));
  }

  void handle(std::size_t agent, const AgentError& failure) {
    const bool had_started = unstarted_.erase(agent) == 0;
    const std::vector<Rank> lost = workers_.mark_lost(agent);
    for (const Rank rank : lost) {
      const std::string loss = had_started ? " is lost, and with it " + topology_.name(lost) : "";
      fail(rank, concat("host ", name_of(agent), loss, ": ", failure.message));
    }
  }

  [[nodiscard]] std::string name_of(std::size_t agent) const {
    return context_.options.hosts[agent].name();
  }

  void fail(Rank rank, const std::string& description) {
    root_cause_.record_failure(rank, description);
    workers_.fail();
  }

  void check_start() {
    if (unstarted_.empty()) return;
    const bool uses_mpi = plan_.hosts.front().start.use_mpi;
    const Timeout limit = context_.settings.start_timeout;
    if (limit && workers_.now() >= *limit) {
      workers_.stop(
          {concat("host ", name_of(*unstarted_.rbegin()), ": its ranks did not start within ",
                  *limit, uses_mpi ? ". They wait for mpirun; --gloo does without it" : "")});
    }
    if (!uses_mpi || !workers_.is_stopping()) return;
    // These hosts are still waiting for mpirun, so their ranks may never start.
    for (const std::size_t agent : unstarted_) workers_.mark_lost(agent);
  }

  /// A rank that waits in MPI before init or after shutdown cannot detect a stopped peer itself.
  void check_for_frozen() {
    for (const Rank rank : workers_.frozen()) {
      workers_.stop({concat(topology_.name(rank), " froze: it has been stopped for ",
                            workers_.frozen_after().value_or(Duration())),
                     rank});
    }
  }

  const JobContext& context_;
  const Plan& plan_;
  Topology topology_;
  WorkerGroup workers_;
  RootCauseFinder root_cause_;

  std::map<std::size_t, LineTagger> mpi_lines_;
  /// How mpirun or a daemon ended. Open MPI silently kills ranks that lose their daemon.
  std::string mpi_exit_;
  std::set<std::size_t> unstarted_;
};

}  // namespace

int supervise(const JobContext& context, const Plan& plan) {
  return Supervisor(context, plan).run();
}

}  // namespace roundel::launcher
