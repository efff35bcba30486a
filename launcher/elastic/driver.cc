#include "launcher/elastic/driver.h"

#include <sys/wait.h>

#include <algorithm>
#include <list>
#include <set>

#include "base/limits.h"
#include "base/overloaded.h"
#include "launcher/agent/message_relay.h"
#include "launcher/elastic/discovery.h"
#include "launcher/elastic/host_state.h"
#include "launcher/elastic/membership.h"
#include "launcher/job/placement.h"
#include "net/bootstrap/launch_info.h"

namespace roundel::launcher {
namespace {

using Outcome = Membership::Outcome;

/// Workers are numbered and ranked as they start. To keep that in the order of the host list, later
/// hosts wait this long for an earlier host's agent.
constexpr Duration kHostOrderTimeout = std::chrono::seconds(3);

class Driver : NonMovable {
 public:
  Driver(const JobContext& context, const ElasticOptions& limits, const JobSpec& spec)
      : context_(context),
        agents_(context.agents),
        limits_(limits),
        spec_(spec),
        workers_(context),
        membership_(limits, context.settings.start_timeout) {
    if (limits.discovery_script.empty()) {
      set_hosts(context.options.hosts);
    } else {
      discovery_.emplace(context.loop, limits, context.settings.start_timeout);
    }
  }

  int run() {
    for (decide(); !membership_.is_over() || !workers_.is_idle(); decide()) {
      const bool awaits_script = discovery_ && discovery_->is_exiting();
      const Duration limit = awaits_script ? std::chrono::milliseconds(5) : kWaitPeriod;
      for (const AgentEvent& received : workers_.wait_for_events(limit)) {
        const auto node =
            std::ranges::find(hosts_, std::optional(received.agent), &HostState::agent);
        if (node == hosts_.end()) continue;  // The agent has been removed.
        std::visit([&](const auto& event) { handle(*node, event); }, received.event);
      }
      workers_.advance();
    }
    const bool is_tcp = context_.settings.transport == TransportKind::tcp;
    return workers_.finish(
        {.cause = membership_.failure(),
         .transports = is_tcp ? "TCP" : "shared memory within hosts and TCP between them",
         .members = membership_.members(),
         .epochs = membership_.epoch(),
         .failures = membership_.failures()});
  }

 private:
  void decide() {
    if (workers_.is_stopping()) membership_.fail({"roundelrun is stopping it"});
    if (membership_.is_over()) discovery_.reset();
    if (discovery_) discover(*discovery_);
    reap_orphans(
        [this](pid_t pid) { return agents_.owns(pid) || (discovery_ && discovery_->owns(pid)); });
    for (const WorkerId id : workers_.frozen()) {
      membership_.remove_worker(
          id, Outcome::killed,
          concat("froze: it has been stopped for ", workers_.frozen_after().value_or(Duration())));
    }
    // A failed host must be blacklisted before its free slots are refilled.
    run_actions();
    if (!has_begun_) wait_for_slots();
    if (has_begun_) membership_.advance(workers_.now(), /*expects_more=*/fill_slots());
    run_actions();
    if (membership_.failure()) workers_.fail();
  }

  void discover(Discovery& discovery) {
    const auto result = discovery.advance(workers_.now());
    if (!result) return;
    const auto* const hosts = std::get_if<Hosts>(&*result);
    std::string problem = hosts == nullptr ? std::get<Error>(*result).what() : "";
    // An empty list is normal before the job has begun.
    if (hosts != nullptr && hosts->empty() && has_begun_) problem = "it printed no host";

    if (hosts != nullptr && problem.empty()) {
      if (!script_problem_.empty()) workers_.print("the discovery script works again");
      set_hosts(*hosts);
    } else if (!has_list_) {
      membership_.fail({concat("the discovery script failed: ", problem)});
    } else if (problem != script_problem_) {
      workers_.print(concat("the discovery script failed, so its last list stands: ", problem));
    }
    script_problem_ = problem;
  }

  void set_hosts(const Hosts& hosts) {
    std::map<std::string, HostState*> known;
    for (HostState& node : hosts_) {
      node.host.slots = 0;
      known.emplace(node.host.name(), &node);
    }
    for (const Host& host : hosts) {
      (known.contains(host.name()) ? *known.at(host.name()) : hosts_.emplace_back()).host = host;
    }
    has_list_ = true;
  }

  [[nodiscard]] Rank listed_slots() const {
    Rank slots = 0;
    for (const HostState& node : hosts_) {
      slots = std::min<Rank>(slots + node.host.slots, limits::kRanks);
    }
    return slots;
  }

  void wait_for_slots() {
    has_begun_ = listed_slots() >= limits_.initial_slots;
    if (has_begun_ || !has_list_ || membership_.is_over()) return;
    const std::string shortage = concat("the job needs ", limits_.initial_slots,
                                        " slots to start, but the hosts have ", listed_slots());
    if (!std::exchange(has_reported_shortage_, true)) {
      workers_.print(shortage + "; waiting for more");
    }
    if (limits_.timeout && workers_.now() >= *limits_.timeout) {
      membership_.fail({concat(shortage, ", and no more came within the --elastic-timeout of ",
                               *limits_.timeout)});
    }
  }

  /// Starts workers, and removes unneeded agents. Returns whether a needed host has yet to answer.
  bool fill_slots() {
    free_ended_slots();
    Rank capacity = std::max(membership_.capacity() - choose_wanted(), 0);
    bool expects_more = false;
    bool is_in_turn = true;
    for (HostState& node : hosts_) {
      std::vector<Rank> slots;
      const bool is_open =
          membership_.accepts_workers() && workers_.now() >= node.blacklisted_until;
      if (is_open) slots = node.free_slots();
      // A replacement belongs on the lost worker's host, even if its slot is not free yet.
      if (is_open && limits_.respawn) {
        const Rank reserved = std::min(ending_workers(node), capacity);
        capacity -= reserved;
        expects_more |= reserved > 0;
      }
      slots.resize(std::min(slots.size(), static_cast<std::size_t>(capacity)));
      capacity -= static_cast<Rank>(slots.size());
      if (slots.empty()) {
        if (node.workers.empty()) remove_agent(node);
      } else if (node.agent && node.info) {
        if (is_in_turn) start_workers(node, *node.agent, *node.info, slots);
      } else {
        start_agent(node);
        expects_more = true;
        is_in_turn &= workers_.now() - node.agent_started_at >= kHostOrderTimeout;
      }
    }
    return expects_more;
  }

  /// Counts the workers that have left the job, but still hold a slot that is listed.
  [[nodiscard]] Rank ending_workers(const HostState& node) const {
    return static_cast<Rank>(std::ranges::count_if(node.workers, [&](const auto& each) {
      const auto& [id, slot] = each;
      return !membership_.has(id) && !succeeded_.contains(id) && slot < node.host.slots;
    }));
  }

  /// A worker that exited with success keeps its slot until another worker asks for a new epoch,
  /// because most likely the program has simply finished.
  void free_ended_slots() {
    if (membership_.has_waiting()) succeeded_.clear();
    std::erase_if(node_of_, [this](const auto& each) {
      const auto& [id, node] = each;
      const bool has_ended = !membership_.has(id) && !workers_.is_awaited(id);
      return has_ended && !succeeded_.contains(id) && node->workers.erase(id) != 0;
    });
  }

  /// Marks the oldest workers with listed slots as wanted, up to the job's capacity. Returns the
  /// slots used.
  Rank choose_wanted() {
    std::vector<WorkerId> ids;
    for (const auto& [id, node] : node_of_) {
      if (membership_.has(id)) ids.push_back(id);
    }
    if (limits_.respawn) {  // A spare may be older than a member.
      std::ranges::sort(ids, {},
                        [this](WorkerId id) { return std::pair(!membership_.is_member(id), id); });
    }
    auto count = static_cast<Rank>(succeeded_.size());
    for (const WorkerId id : ids) {
      const HostState& node = *node_of_.at(id);
      const bool is_wanted =
          node.workers.at(id) < node.host.slots && count < membership_.capacity();
      membership_.set_wanted(id, is_wanted);
      count += is_wanted ? 1 : 0;
    }
    return count;
  }

  void start_agent(HostState& node) {
    const Timeout limit = context_.settings.start_timeout;
    if (!node.agent) {
      node.agent_started_at = workers_.now();
      try {
        node.agent = agents_.add(node.host);
      } catch (const Error& error) {
        handle(node, AgentError{error.what()});
      }
    } else if (limit && workers_.now() - node.agent_started_at >= *limit) {
      handle(node, AgentError{concat("it did not answer within ", *limit, " (--start-timeout)",
                                     agents_.ssh_error_suffix(*node.agent))});
    }
  }

  void remove_agent(HostState& node) {
    if (node.agent) agents_.remove(*node.agent);
    node.agent.reset();
    node.info.reset();
  }

  void start_workers(HostState& node, std::size_t agent, const HostInfo& info,
                     const std::vector<Rank>& slots) {
    // Some programs read their rank before `init`. They get the rank that a full job would give.
    Hosts hosts;
    Rank first_rank = 0;
    Rank slots_sharing_cores = 0;
    for (const HostState& each : hosts_) {
      if (&each == &node) first_rank = static_cast<Rank>(host_of_each_rank(hosts).size());
      const bool shares_cores = &each == &node || (each.host.is_local && node.host.is_local);
      if (shares_cores) slots_sharing_cores += each.host.slots;
      hosts.push_back(each.host);
    }
    const Topology expected(host_of_each_rank(hosts));

    for (const Rank slot : slots) {
      const WorkerId id = workers_.add(agent, node.host.name());
      node.workers.emplace(id, slot);
      node_of_.emplace(id, &node);
      membership_.add(id, node.host.name(), slot);
      Environment::Values variables = place_variables(expected, first_rank + slot);
      variables.insert({{std::string(kWorkerVariable), to_text(id)},
                        {"ROUNDEL_SLOT", to_text(slot)},
                        {"ROUNDEL_ELASTIC", "1"},
                        {"HOROVOD_ELASTIC", "1"}});
      if (limits_.respawn) variables.emplace("ROUNDEL_RESPAWN", "1");
      if (!spec_.environment.contains("OMP_NUM_THREADS")) {
        const int share = info.processors / std::min(slots_sharing_cores, limits_.max_workers);
        variables.emplace("OMP_NUM_THREADS", to_text(std::max(share, 1)));
      }
      agents_.send(agent, Start{.first_rank = id, .ranks = {std::move(variables)}});
    }
  }

  void handle(HostState& /*node*/, const auto& /*event*/) {}
  static void handle(HostState& node, const HostInfo& info) { node.info = info; }

  void handle(HostState& /*node*/, const WorkerMessage& message) {
    if (const auto report = Report::parse(message.text)) {
      membership_.handle_report(message.worker, *report, workers_.now());
    }
  }

  void handle(HostState& /*node*/, StatusChange change) {
    if (!workers_.record_status(change)) return;
    const int status = change.wait_status;
    if (status == 0 && membership_.has(change.rank)) succeeded_.insert(change.rank);
    const Outcome failure = WIFEXITED(status) ? Outcome::error : Outcome::killed;
    membership_.remove_worker(change.rank, status == 0 ? Outcome::success : failure,
                              workers_.describe_end(change.rank));
  }

  void handle(HostState& node, const AgentError& failure) {
    const bool was_starting = !node.info;
    const std::vector<WorkerId> lost =
        node.agent ? workers_.mark_lost(*node.agent) : std::vector<Rank>();
    remove_agent(node);
    for (const WorkerId id : lost) {
      membership_.remove_worker(id, Outcome::killed, "is lost with its host: " + failure.message);
    }
    if (limits_.respawn && !was_starting) {
      // A host that has gone takes long to refuse a new agent, so try any other host first.
      const auto is_node = [&](const HostState& each) { return &each == &node; };
      hosts_.splice(hosts_.end(), hosts_, std::ranges::find_if(hosts_, is_node));
    }
    if (!was_starting || membership_.is_over()) return;
    const std::string description =
        concat("host ", node.host.name(), " cannot join: ", failure.message);
    workers_.print(concat(description, "; ", node.blacklist(workers_.now(), limits_.cooldown)));
    membership_.record_start_failure(description);
  }

  void handle_loss(const Membership::WorkerLost& loss) {
    // After a successful exit, this only kills the processes that the worker left behind.
    workers_.evict(loss.worker, loss.description.empty() ? grace() : Duration());
    std::string line = loss.description;
    if (!limits_.respawn) {
      line += "; " + node_of_.at(loss.worker)->blacklist(workers_.now(), limits_.cooldown);
    }
    if (!loss.description.empty()) workers_.print(line);
  }

  void run_actions() {
    const Overloaded perform{
        [&](const Membership::Notify& notify) { send(notify.worker, notify.notice); },
        [&](Membership::BeginEpoch /*begin*/) { assign_ranks(); },
        [&](const Membership::WorkerLost& loss) { handle_loss(loss); },
        [&](Membership::Release release) {
          workers_.evict(release.worker, release.is_listening ? grace() : Duration());
        },
        [&](const Membership::Print& print) { workers_.print(print.line); }};
    for (const Membership::Action& action : membership_.take_actions()) std::visit(perform, action);
  }

  [[nodiscard]] Duration grace() const { return context_.options.grace_period; }

  void send(WorkerId id, const Notice& notice) {
    const auto found = node_of_.find(id);
    if (found == node_of_.end()) return;
    if (const auto agent = found->second->agent) {
      agents_.send(*agent, WorkerMessage{id, notice.encode()});
    }
  }

  void assign_ranks() {
    const std::vector<WorkerId>& members = membership_.members();
    std::vector<std::string> hosts;
    for (const WorkerId id : members) hosts.push_back(node_of_.at(id)->host.name());
    const Topology topology(std::move(hosts));
    const HostInfo first = info_of(members.front());
    const bool is_one_machine = std::ranges::all_of(
        members, [&](WorkerId id) { return info_of(id).machine == first.machine; });

    for (Rank rank = 0; const WorkerId id : members) {
      Environment::Values variables = place_variables(topology, rank++);
      variables.emplace(net::kAddressVariable,
                        is_one_machine ? concat(spec_.socket_prefix, "-", membership_.epoch())
                                       : addresses(first, info_of(id)));
      // Each epoch has its own token, so a worker from another epoch cannot connect.
      variables.emplace(net::kTokenVariable, concat(spec_.token, "-", membership_.epoch()));
      variables.emplace("ROUNDEL_ELASTIC_EPOCH", to_text(membership_.epoch()));
      send(id, {.kind = Notice::Kind::place, .variables = std::move(variables)});
    }
  }

  [[nodiscard]] HostInfo info_of(WorkerId id) const {
    return node_of_.at(id)->info.value_or(HostInfo());
  }

  /// The address that ssh used is the most likely to work.
  static std::string addresses(const HostInfo& server, const HostInfo& client) {
    const std::string& ssh = server.ssh_server.empty() ? client.ssh_client : server.ssh_server;
    return join(net::preferring(ssh, server.rendezvous), ",");
  }

  const JobContext& context_;
  AgentPool& agents_;
  const ElasticOptions& limits_;
  const JobSpec& spec_;
  WorkerGroup workers_;
  Membership membership_;
  /// All hosts ever listed, oldest first. A host is never removed, so that its blacklisting lasts.
  std::list<HostState> hosts_;
  /// The host of each worker that holds a slot.
  std::map<WorkerId, HostState*> node_of_;
  std::set<WorkerId> succeeded_;

  std::optional<Discovery> discovery_;
  std::string script_problem_;
  bool has_list_ = false;
  bool has_reported_shortage_ = false;
  /// Whether the hosts have had enough slots to start the job.
  bool has_begun_ = false;
};

}  // namespace

int run_elastic_job(const JobContext& context, const ElasticOptions& limits, const JobSpec& spec) {
  return Driver(context, limits, spec).run();
}

}  // namespace roundel::launcher
