#include "launcher/job/probe_hosts.h"

#include <algorithm>
#include <set>
#include <span>

#include "launcher/agent/stand_ins.h"
#include "launcher/job/placement.h"
#include "net/address.h"
#include "net/bootstrap/launch_info.h"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// After one host has failed, how long the others have to be named with it.
constexpr Duration kTimeToFail = 1s;

class Muster {
 public:
  Muster(AgentPool& agents, Signals& signals, const Options& options, const Settings& settings,
         const JobSpec& spec)
      : agents_(agents), signals_(signals), options_(options), settings_(settings), spec_(spec) {}

  Plan run() {
    call_roll();
    addresses_.assign(stations_.size(), spec_.socket_prefix);
    if (stations_.size() > 1) find_routes();
    const std::string obstacle = may_use_mpi(options_, settings_) ? find_mpi_obstacle() : "";
    const bool must_use_mpi = options_.use_mpi.value_or(settings_.transport == TransportKind::mpi);
    if (must_use_mpi && !obstacle.empty()) {
      throw Error(ErrorCode::system, concat("cannot use MPI: ", obstacle));
    }
    const bool use_mpi = may_use_mpi(options_, settings_) && obstacle.empty();
    place_ranks();
    if (use_mpi) plan_mpirun();
    return {.stations = stations_, .transports = describe_transports(use_mpi, obstacle)};
  }

 private:
  /// Waits for one answer from each of `asked`.
  template <typename Answer>
  std::vector<Answer> collect(std::span<const Station> asked, Timeout timeout) {
    std::map<std::size_t, Answer> answers;
    std::map<std::size_t, std::string> troubles;
    net::Waiter waiter(agents_.loop(), timeout, [this] { check_signals(); });
    while (answers.size() + troubles.size() < asked.size()) {
      if (!waiter.wait()) break;
      for (auto& [agent, event] : agents_.take()) {
        if (auto* answer = std::get_if<Answer>(&event)) answers.emplace(agent, std::move(*answer));
        if (const auto* trouble = std::get_if<Trouble>(&event)) {
          if (troubles.empty()) waiter = {agents_.loop(), kTimeToFail, [this] { check_signals(); }};
          troubles.emplace(agent, trouble->message);
        }
      }
    }

    std::vector<Answer> in_order;
    const bool has_timed_out = troubles.empty();
    for (const Station& station : asked) {
      if (answers.contains(station.agent)) {
        in_order.push_back(answers.at(station.agent));
      } else if (has_timed_out) {
        troubles[station.agent] = concat("it did not answer within ", timeout.value_or(0s),
                                         " (--start-timeout)", agents_.last_words(station.agent));
      }
    }
    if (!troubles.empty()) throw failure(troubles);
    return in_order;
  }

  [[nodiscard]] Error failure(const std::map<std::size_t, std::string>& troubles) const {
    std::vector<std::string> lines;
    for (const auto& [agent, message] : troubles) {
      lines.push_back(concat("host ", options_.hosts[agent].name(), ": ", message));
    }
    return {ErrorCode::peer, join(lines, "\n")};
  }

  void check_signals() {
    while (const auto signal = signals_.take()) {
      if (is_ending(*signal)) throw Interruption{*signal};
    }
  }

  /// Two names that the resolver could not tell to be one machine become one host now.
  void call_roll() {
    std::vector<Station> listed;
    for (const Host& host : options_.hosts) listed.push_back({listed.size(), host});
    const std::vector<Ready> answers = collect<Ready>(listed, settings_.start_timeout);
    for (Station& station : listed) {
      station.ready = answers[station.agent];
      const auto twin = std::ranges::find_if(stations_, [&](const Station& other) {
        return is_same_machine(other.ready, station.ready) && !other.host.is_pretend() &&
               other.ready.host_name == station.ready.host_name;
      });
      if (twin == stations_.end() || station.host.is_pretend()) {
        stations_.push_back(station);
      } else {
        twin->host.slots += station.host.slots;
        agents_.dismiss(station.agent);
      }
    }
  }

  [[nodiscard]] bool is_one_machine() const {
    return std::ranges::all_of(stations_, [&](const Station& station) {
      return is_same_machine(station.ready, stations_.front().ready);
    });
  }

  void find_routes() {
    const Station& first = stations_.front();
    const auto others = std::span(stations_).subspan(1);
    agents_.send(first.agent, Listen{.on_loopback = is_one_machine()});
    const auto listening = collect<Listening>({&first, 1}, settings_.start_timeout).front();
    for (const Station& station : others) {
      // The address that ssh has used is the best guess.
      const std::string& guess =
          first.host.is_local ? station.ready.ssh_client : first.ready.ssh_server;
      Probe probe;
      for (const std::string& address : listening.addresses) {
        const bool is_guess = net::Endpoint::parse(address).host == guess;
        probe.addresses.insert(is_guess ? probe.addresses.begin() : probe.addresses.end(), address);
      }
      agents_.send(station.agent, probe);
    }

    // An agent knows more about its own failure.
    const auto routes = collect<Route>(others, net::extended(settings_.start_timeout, 1s));
    own_ends_.resize(stations_.size());
    for (std::size_t index = stations_.size(); index-- > 1;) {
      const Route& route = routes[index - 1];
      addresses_.front() = addresses_[index] = to_text(net::Endpoint{route.to, listening.port});
      own_ends_.front().push_back(route.to);
      own_ends_[index].push_back(route.from);
    }
  }

  [[nodiscard]] std::string find_mpi_obstacle() const {
    const Station& first = stations_.front();
    std::map<std::string, const Station*> by_name;
    for (const Station& station : stations_) {
      const std::string name = station.host.name();
      if (!station.ready.mpi_obstacle.empty()) {
        return concat("on ", name, ", ", station.ready.mpi_obstacle);
      }
      if (station.ready.mpi_version != first.ready.mpi_version) {
        return concat(first.host.name(), " has Open MPI ", first.ready.mpi_version, ", but ", name,
                      " has ", station.ready.mpi_version);
      }
      const Station& namesake = *by_name.emplace(station.ready.host_name, &station).first->second;
      if (!is_same_machine(namesake.ready, station.ready)) {
        return concat(namesake.host.name(), " and ", name, " both call themselves ",
                      station.ready.host_name, ", which Open MPI cannot tell apart");
      }
    }
    const bool is_ipv6 = addresses_.front().starts_with('[');
    return is_ipv6 && !options_.use_mpi ? "the route is IPv6, which many builds of it lack" : "";
  }

  void place_ranks() {
    Hosts hosts;
    std::map<std::string, Rank> ranks_on_kernel;
    for (const Station& station : stations_) {
      hosts.push_back(station.host);
      ranks_on_kernel[station.ready.kernel] += station.host.slots;
    }
    const Topology topology(host_of_each_rank(hosts));
    Rank rank = 0;
    for (std::size_t index = 0; index < stations_.size(); ++index) {
      Station& station = stations_[index];
      Environment::Values shared{{std::string(net::kAddressVariable), addresses_[index]},
                                 {std::string(net::kTokenVariable), spec_.token}};
      // Left alone, every rank would start a compute thread for every core.
      if (topology.size() > 1 && !spec_.environment.contains("OMP_NUM_THREADS")) {
        const int share = station.ready.processors / ranks_on_kernel[station.ready.kernel];
        shared.emplace("OMP_NUM_THREADS", to_text(std::max(share, 1)));
      }
      const net::Endpoint store{
          stations_.size() == 1 ? "127.0.0.1" : net::Endpoint::parse(addresses_[index]).host,
          stations_.front().ready.store_port};
      station.start.first_rank = rank;
      for (; rank < station.start.first_rank + station.host.slots; ++rank) {
        Environment::Values& variables = station.start.ranks.emplace_back(shared);
        variables.merge(place_variables(topology, rank));
        variables.merge(torch_variables(topology, rank, store, spec_.environment));
      }
    }
  }

  void plan_mpirun() {
    const std::string given = join(options_.mpirun_arguments, " ");
    const bool has_own_interfaces = given.find("_if_") != std::string::npos ||
                                    std::ranges::any_of(spec_.environment, [](const auto& entry) {
                                      return entry.first.find("_MCA_") != std::string::npos &&
                                             entry.first.find("_if_") != std::string::npos;
                                    });
    std::vector<std::string> slots;
    Rank ranks = 0;
    for (std::size_t index = 0; index < stations_.size(); ++index) {
      Station& station = stations_[index];
      station.start.use_mpi = true;
      if (!has_own_interfaces && !is_one_machine())
        station.start.route_addresses = own_ends_[index];
      slots.push_back(concat(station.ready.host_name, ":", station.host.slots));
      ranks += station.host.slots;
    }
    if (is_one_machine()) slots = {concat("localhost:", ranks)};

    std::vector<std::string>& command = stations_.front().start.mpirun;
    // The daemons are to stay children of the agents.
    command = {"mpirun", "--leave-session-attached", "-np", to_text(ranks), "-H", join(slots, ",")};
    if (given.find("-map-by") == std::string::npos)
      command.insert(command.end(), {"--map-by", "slot"});
    if (given.find("-bind-to") == std::string::npos)
      command.insert(command.end(), {"--bind-to", "none"});
    for (const auto& words : {options_.mpirun_arguments, seat_command()}) {
      command.insert(command.end(), words.begin(), words.end());
    }
  }

  [[nodiscard]] std::string describe_transports(bool use_mpi, const std::string& obstacle) const {
    std::string mpi = concat("Open MPI ", stations_.front().ready.mpi_version);
    if (settings_.transport == TransportKind::mpi) return mpi;
    if (settings_.transport == TransportKind::tcp) return "TCP";
    if (stations_.size() == 1) return "shared memory";
    const bool over_mpi = use_mpi && settings_.transport == TransportKind::automatic;
    return concat("shared memory within hosts and ", over_mpi ? mpi : "TCP", " between them",
                  obstacle.empty() ? "" : concat(" (not Open MPI: ", obstacle, ")"));
  }

  AgentPool& agents_;
  Signals& signals_;
  const Options& options_;
  const Settings& settings_;
  const JobSpec& spec_;

  std::vector<Station> stations_;
  /// For each station: where its ranks find rank 0, and its own addresses on the routes.
  std::vector<std::string> addresses_;
  std::vector<std::vector<std::string>> own_ends_;
};

}  // namespace

bool may_use_mpi(const Options& options, const Settings& settings) {
  const bool is_default = settings.transport == TransportKind::automatic &&
                          (options.hosts.size() > 1 || !options.mpirun_arguments.empty());
  return options.use_mpi.value_or(settings.transport == TransportKind::mpi || is_default);
}

Plan probe_hosts(AgentPool& agents, Signals& signals, const Options& options,
                 const Settings& settings, const JobSpec& spec) {
  return Muster(agents, signals, options, settings, spec).run();
}

}  // namespace roundel::launcher
