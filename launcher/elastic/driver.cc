#include "launcher/elastic/driver.h"

#include <sys/wait.h>

#include <algorithm>
#include <set>

#include "base/overloaded.h"
#include "launcher/agent/lobby.h"
#include "launcher/elastic/discovery.h"
#include "launcher/elastic/membership.h"
#include "launcher/elastic/sites.h"
#include "launcher/job/placement.h"
#include "net/address.h"
#include "net/bootstrap/launch_info.h"

namespace roundel::launcher {
namespace {

using Fate = Membership::Fate;

/// Workers are numbered and ranked as they start. So that this follows the list, later hosts wait
/// this long for one that has not answered.
constexpr Duration kTimeToKeepPlace = std::chrono::seconds(3);

class Driver : NonMovable {
 public:
  Driver(const Command& command, const Elasticity& limits, const JobSpec& spec)
      : command_(command),
        agents_(command.agents),
        limits_(limits),
        spec_(spec),
        workers_(command),
        membership_(limits, command.settings.start_timeout) {
    if (limits.discovery_script.empty()) {
      list(command.options.hosts);
    } else {
      discovery_.emplace(command.loop, limits, command.settings.start_timeout);
    }
  }

  int run() {
    for (decide(); !membership_.is_over() || !workers_.is_idle(); decide()) {
      const bool awaits_script = discovery_ && discovery_->is_exiting();
      const Duration limit = awaits_script ? std::chrono::milliseconds(5) : kWaitPeriod;
      for (const AgentPool::News& news : workers_.listen(limit)) {
        if (Site* const site = sites_.with_agent(news.agent)) {
          std::visit([&](const auto& event) { hear(*site, event); }, news.event);
        }
      }
      workers_.attend();
    }
    const bool is_tcp = command_.settings.transport == TransportKind::tcp;
    return workers_.finish(
        {.cause = membership_.failure(),
         .transports = is_tcp ? "TCP" : "shared memory within hosts and TCP between them",
         .members = membership_.members(),
         .epochs = membership_.epoch()});
  }

 private:
  void decide() {
    if (workers_.is_stopping()) membership_.fail({"roundelrun is stopping it"});
    if (membership_.is_over()) discovery_.reset();
    if (discovery_) discover(*discovery_);
    reap_strays(
        [this](pid_t pid) { return agents_.owns(pid) || (discovery_ && discovery_->owns(pid)); });
    for (const WorkerId id : workers_.frozen()) {
      membership_.lose(
          id, Fate::killed,
          concat("froze: it has been stopped for ", workers_.frozen_after().value_or(Duration())));
    }
    // A host is to be barred before its free slots are filled.
    act();
    if (!has_begun_) wait_for_slots();
    if (has_begun_) membership_.advance(workers_.now(), /*expects_more=*/staff());
    act();
    if (membership_.failure()) workers_.fail();
  }

  void discover(Discovery& discovery) {
    const auto finding = discovery.advance(workers_.now());
    if (!finding) return;
    const auto* const hosts = std::get_if<Hosts>(&*finding);
    std::string problem = hosts == nullptr ? std::get<Error>(*finding).what() : "";
    // Before the job has begun, there may rightly be none yet.
    if (hosts != nullptr && hosts->empty() && has_begun_) problem = "it printed no host";

    if (hosts != nullptr && problem.empty()) {
      if (!script_problem_.empty()) workers_.say("the discovery script works again");
      list(*hosts);
    } else if (!has_list_) {
      membership_.fail({concat("the discovery script failed: ", problem)});
    } else if (problem != script_problem_) {
      workers_.say(concat("the discovery script failed, so its last list stands: ", problem));
    }
    script_problem_ = problem;
  }

  void list(const Hosts& hosts) {
    sites_.list(hosts);
    has_list_ = true;
  }

  void wait_for_slots() {
    has_begun_ = sites_.listed_slots() >= limits_.initial;
    if (has_begun_ || !has_list_ || membership_.is_over()) return;
    const std::string shortage =
        concat("the job needs ", limits_.initial, " slots to start, but the hosts have ",
               sites_.listed_slots());
    if (!std::exchange(has_said_shortage_, true)) workers_.say(shortage + "; waiting for more");
    if (limits_.timeout && workers_.now() >= *limits_.timeout) {
      membership_.fail({concat(shortage, ", and no more came within the --elastic-timeout of ",
                               *limits_.timeout)});
    }
  }

  /// Fills the free slots, and leaves hosts that are not needed. Returns whether any that are
  /// needed have yet to answer.
  bool staff() {
    vacate();
    Rank room = std::max(limits_.most - choose_wanted(), 0);
    bool expects_more = false;
    bool is_in_turn = true;
    for (Site& site : sites_) {
      std::vector<Rank> slots;
      const bool is_open = membership_.takes_workers() && workers_.now() >= site.barred_until;
      if (is_open) slots = site.free_slots();
      slots.resize(std::min(slots.size(), static_cast<std::size_t>(room)));
      room -= static_cast<Rank>(slots.size());
      if (slots.empty()) {
        if (site.workers.empty()) dismiss(site);
      } else if (site.agent && site.ready) {
        if (is_in_turn) start(site, *site.agent, *site.ready, slots);
      } else {
        call(site);
        expects_more = true;
        is_in_turn &= workers_.now() - site.called_at >= kTimeToKeepPlace;
      }
    }
    return expects_more;
  }

  /// Frees the slots of workers that have ended. One that has succeeded keeps its own until another
  /// asks to go on, since most likely the program is simply over.
  void vacate() {
    if (membership_.has_waiting()) succeeded_.clear();
    std::erase_if(site_of_, [this](const auto& each) {
      const auto& [id, site] = each;
      const bool has_ended = !membership_.has(id) && !workers_.is_awaited(id);
      return has_ended && !succeeded_.contains(id) && site->workers.erase(id) != 0;
    });
  }

  /// The oldest workers whose slots are listed. Returns how many they are.
  Rank choose_wanted() {
    auto count = static_cast<Rank>(succeeded_.size());
    for (const auto& [id, site] : site_of_) {
      if (!membership_.has(id)) continue;
      const bool is_wanted = site->workers.at(id) < site->host.slots && count < limits_.most;
      membership_.set_wanted(id, is_wanted);
      count += is_wanted ? 1 : 0;
    }
    return count;
  }

  void call(Site& site) {
    const Timeout limit = command_.settings.start_timeout;
    if (!site.agent) {
      site.called_at = workers_.now();
      try {
        site.agent = agents_.add(site.host);
      } catch (const Error& error) {
        hear(site, Trouble{error.what()});
      }
    } else if (limit && workers_.now() - site.called_at >= *limit) {
      hear(site, Trouble{concat("it did not answer within ", *limit, " (--start-timeout)",
                                agents_.last_words(*site.agent))});
    }
  }

  void dismiss(Site& site) {
    if (site.agent) agents_.dismiss(*site.agent);
    site.agent.reset();
    site.ready.reset();
  }

  void start(Site& site, std::size_t agent, const Ready& ready, const std::vector<Rank>& slots) {
    // For programs that read their variables before `init`, the place that all slots would give.
    Hosts hosts;
    Rank first_rank = 0;
    Rank neighbours = 0;
    for (const Site& each : sites_) {
      if (&each == &site) first_rank = static_cast<Rank>(host_of_each_rank(hosts).size());
      const bool shares_cores = &each == &site || (each.host.is_local && site.host.is_local);
      if (shares_cores) neighbours += each.host.slots;
      hosts.push_back(each.host);
    }
    const Topology likely(host_of_each_rank(hosts));

    for (const Rank slot : slots) {
      const WorkerId id = workers_.enlist(agent, site.host.name());
      site.workers.emplace(id, slot);
      site_of_.emplace(id, &site);
      membership_.add(id, site.host.name(), slot);
      Environment::Values variables = place_variables(likely, first_rank + slot);
      variables.insert({{std::string(kWorkerVariable), to_text(id)},
                        {"ROUNDEL_SLOT", to_text(slot)},
                        {"ROUNDEL_ELASTIC", "1"},
                        {"HOROVOD_ELASTIC", "1"}});
      if (!spec_.environment.contains("OMP_NUM_THREADS")) {
        const int share = ready.processors / std::min(neighbours, limits_.most);
        variables.emplace("OMP_NUM_THREADS", to_text(std::max(share, 1)));
      }
      agents_.send(agent, Start{.first_rank = id, .ranks = {std::move(variables)}});
    }
  }

  void hear(Site& /*site*/, const auto& /*event*/) {}
  static void hear(Site& site, const Ready& ready) { site.ready = ready; }

  void hear(Site& /*site*/, const Note& note) {
    if (const auto report = Report::parse(note.text)) {
      membership_.hear(note.worker, *report, workers_.now());
    }
  }

  void hear(Site& /*site*/, Change change) {
    if (!workers_.note(change)) return;
    const int status = change.wait_status;
    if (status == 0 && membership_.has(change.rank)) succeeded_.insert(change.rank);
    const Fate failure = WIFEXITED(status) ? Fate::error : Fate::killed;
    membership_.lose(change.rank, status == 0 ? Fate::success : failure,
                     workers_.fate(change.rank));
  }

  void hear(Site& site, const Trouble& trouble) {
    const bool was_called = !site.ready;
    const std::vector<WorkerId> lost =
        site.agent ? workers_.write_off(*site.agent) : std::vector<Rank>();
    dismiss(site);
    for (const WorkerId id : lost) {
      membership_.lose(id, Fate::killed, "is lost with its host: " + trouble.message);
    }
    if (!was_called || membership_.is_over()) return;
    const std::string account =
        concat("host ", site.host.name(), " cannot join: ", trouble.message);
    workers_.say(concat(account, "; ", site.bar(workers_.now(), limits_.cooldown)));
    membership_.note_false_start(account);
  }

  void act() {
    const Overloaded perform{
        [&](const Membership::Tell& tell) { send(tell.worker, tell.notice); },
        [&](Membership::Begin /*begin*/) { hand_out_places(); },
        [&](const Membership::Lose& loss) {
          // After success, it is only what the worker has left behind that goes.
          workers_.evict(loss.worker, loss.account.empty() ? grace() : Duration());
          const std::string ban = site_of_.at(loss.worker)->bar(workers_.now(), limits_.cooldown);
          if (!loss.account.empty()) workers_.say(concat(loss.account, "; ", ban));
        },
        [&](Membership::Release release) {
          workers_.evict(release.worker, release.is_listening ? grace() : Duration());
        },
        [&](const Membership::Say& say) { workers_.say(say.line); }};
    for (const Membership::Action& action : membership_.take_actions()) std::visit(perform, action);
  }

  [[nodiscard]] Duration grace() const { return command_.options.grace_period; }

  void send(WorkerId id, const Notice& notice) {
    const auto found = site_of_.find(id);
    if (found == site_of_.end()) return;
    if (const auto agent = found->second->agent) agents_.send(*agent, Note{id, notice.encode()});
  }

  void hand_out_places() {
    const std::vector<WorkerId>& members = membership_.members();
    std::vector<std::string> hosts;
    for (const WorkerId id : members) hosts.push_back(site_of_.at(id)->host.name());
    const Topology topology(std::move(hosts));
    const Ready first = ready_of(members.front());
    const bool is_one_machine = std::ranges::all_of(
        members, [&](WorkerId id) { return is_same_machine(ready_of(id), first); });

    for (Rank rank = 0; const WorkerId id : members) {
      Environment::Values variables = place_variables(topology, rank++);
      variables.emplace(net::kAddressVariable,
                        is_one_machine ? concat(spec_.socket_prefix, "-", membership_.epoch())
                                       : addresses(first, ready_of(id)));
      // Every connection proves the token, so one from another epoch gets in nowhere.
      variables.emplace(net::kTokenVariable, concat(spec_.token, "-", membership_.epoch()));
      variables.emplace("ROUNDEL_ELASTIC_EPOCH", to_text(membership_.epoch()));
      send(id, {.kind = Notice::Kind::place, .variables = std::move(variables)});
    }
  }

  [[nodiscard]] Ready ready_of(WorkerId id) const {
    return site_of_.at(id)->ready.value_or(Ready());
  }

  /// The address that ssh has used is the best guess, and gets a head start.
  static std::string addresses(const Ready& listener, const Ready& connector) {
    const std::string& guess =
        listener.ssh_server.empty() ? connector.ssh_client : listener.ssh_server;
    std::vector<std::string> sorted;
    for (const std::string& address : listener.rendezvous) {
      const bool is_guess = net::Endpoint::parse(address).host == guess;
      sorted.insert(is_guess ? sorted.begin() : sorted.end(), address);
    }
    return join(sorted, ",");
  }

  const Command& command_;
  AgentPool& agents_;
  const Elasticity& limits_;
  const JobSpec& spec_;
  WorkerGroup workers_;
  Membership membership_;
  Sites sites_;
  /// Of each worker that has a slot.
  std::map<WorkerId, Site*> site_of_;
  std::set<WorkerId> succeeded_;

  std::optional<Discovery> discovery_;
  std::string script_problem_;
  bool has_list_ = false;
  bool has_said_shortage_ = false;
  /// Whether enough slots have been listed to start with.
  bool has_begun_ = false;
};

}  // namespace

int drive(const Command& command, const Elasticity& limits, const JobSpec& spec) {
  return Driver(command, limits, spec).run();
}

}  // namespace roundel::launcher
