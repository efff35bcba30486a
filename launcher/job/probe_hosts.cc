#include "launcher/job/probe_hosts.h"

#include <algorithm>
#include <span>

#include "launcher/agent/mpi_placeholders.h"
#include "launcher/job/placement.h"
#include "net/bootstrap/launch_info.h"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// After one host fails, how long to wait for other failures so that one error names them all.
constexpr Duration kErrorCollectionTime = 1s;

class HostProber {
 public:
  HostProber(const JobContext& context, const JobSpec& spec) : context_(context), spec_(spec) {}

  Plan run() {
    collect_host_info();
    if (hosts_.size() > 1) find_routes();
    const std::string mpi_error = spec_.may_use_mpi ? find_mpi_error() : "";
    const bool must_use_mpi = options_.use_mpi.value_or(settings_.transport == TransportKind::mpi);
    if (must_use_mpi && !mpi_error.empty()) {
      throw Error(ErrorCode::system, concat("cannot use MPI: ", mpi_error));
    }
    const bool use_mpi = spec_.may_use_mpi && mpi_error.empty();
    place_ranks();
    if (use_mpi) plan_mpirun();
    return {.hosts = hosts_, .transports = describe_transports(use_mpi, mpi_error)};
  }

 private:
  /// Waits for one answer from each of `asked`.
  template <typename Answer>
  std::vector<Answer> collect(std::span<const HostPlan> asked, Timeout timeout) {
    std::map<std::size_t, Answer> answers;
    std::map<std::size_t, std::string> errors;
    net::Waiter waiter(context_.loop, timeout, [this] { check_signals(); });
    while (answers.size() + errors.size() < asked.size()) {
      if (!waiter.wait()) break;
      for (auto& [agent, event] : agents_.take()) {
        if (auto* answer = std::get_if<Answer>(&event)) answers.emplace(agent, std::move(*answer));
        if (const auto* failure = std::get_if<AgentError>(&event)) {
          if (errors.empty()) {
            waiter = {context_.loop, kErrorCollectionTime, [this] { check_signals(); }};
          }
          errors.emplace(agent, failure->message);
        }
      }
    }

    std::vector<Answer> in_order;
    const bool has_timed_out = errors.empty();
    for (const HostPlan& node : asked) {
      if (answers.contains(node.agent)) {
        in_order.push_back(answers.at(node.agent));
      } else if (has_timed_out) {
        errors[node.agent] = concat("it did not answer within ", timeout.value_or(0s),
                                    " (--start-timeout)", agents_.ssh_error_suffix(node.agent));
      }
    }
    if (errors.empty()) return in_order;
    std::vector<std::string> lines;
    for (const auto& [agent, message] : errors) {
      lines.push_back(concat("host ", options_.hosts[agent].name(), ": ", message));
    }
    throw Error(ErrorCode::peer, join(lines, "\n"));
  }

  void check_signals() {
    while (const auto signal = context_.signals.take()) {
      if (is_termination_signal(*signal)) throw Interruption{*signal};
    }
  }

  /// Also merges hosts that turn out to be one machine, which name resolution did not show.
  void collect_host_info() {
    std::vector<HostPlan> listed;
    for (const Host& host : options_.hosts) listed.push_back({listed.size(), host});
    const std::vector<HostInfo> answers = collect<HostInfo>(listed, settings_.start_timeout);
    for (HostPlan& node : listed) {
      node.info = answers[node.agent];
      node.rendezvous = spec_.socket_prefix;
      const auto duplicate = std::ranges::find_if(hosts_, [&](const HostPlan& other) {
        return other.info.machine == node.info.machine && !other.host.is_simulated() &&
               other.info.host_name == node.info.host_name;
      });
      if (duplicate == hosts_.end() || node.host.is_simulated()) {
        hosts_.push_back(node);
      } else {
        duplicate->host.slots += node.host.slots;
        agents_.remove(node.agent);
      }
    }
  }

  [[nodiscard]] bool is_one_machine() const {
    const net::Machine& first = hosts_.front().info.machine;
    return std::ranges::all_of(hosts_, [&](auto& node) { return node.info.machine == first; });
  }

  void find_routes() {
    HostPlan& first = hosts_.front();
    const auto others = std::span(hosts_).subspan(1);
    const bool on_loopback = is_one_machine();
    agents_.send(first.agent, Listen{on_loopback});
    const auto listening = collect<Listening>({&first, 1}, settings_.start_timeout).front();
    for (const HostPlan& node : others) {
      // The address that ssh used is the most likely to work.
      const std::string& ssh = first.host.is_local ? node.info.ssh_client : first.info.ssh_server;
      agents_.send(node.agent, Probe{net::preferring(ssh, listening.addresses)});
    }

    // The agents should time out first, because their errors list the addresses that they tried.
    const auto routes = collect<Route>(others, net::extended(settings_.start_timeout, 1s));
    for (std::size_t index = others.size(); index-- > 0;) {
      const Route& route = routes[index];
      first.rendezvous = others[index].rendezvous =
          to_text(net::Endpoint{route.to, listening.port});
      if (on_loopback) continue;
      first.start.route_addresses.push_back(route.to);
      others[index].start.route_addresses.push_back(route.from);
    }
  }

  [[nodiscard]] std::string find_mpi_error() const {
    const HostPlan& first = hosts_.front();
    std::map<std::string, const HostPlan*> by_name;
    for (const HostPlan& node : hosts_) {
      const std::string name = node.host.name();
      if (!node.info.mpi_error.empty()) return concat("on ", name, ", ", node.info.mpi_error);
      if (node.info.mpi_version != first.info.mpi_version) {
        return concat(first.host.name(), " has Open MPI ", first.info.mpi_version, ", but ", name,
                      " has ", node.info.mpi_version);
      }
      const HostPlan& same_name = *by_name.emplace(node.info.host_name, &node).first->second;
      if (same_name.info.machine != node.info.machine) {
        return concat(same_name.host.name(), " and ", name, " both call themselves ",
                      node.info.host_name, ", which Open MPI cannot tell apart");
      }
    }
    const bool is_ipv6 = first.rendezvous.starts_with('[');
    return is_ipv6 && !options_.use_mpi ? "the route is IPv6, which many builds of it lack" : "";
  }

  void place_ranks() {
    std::map<std::string, Rank> ranks_on_kernel;
    for (const HostPlan& node : hosts_)
      ranks_on_kernel[node.info.machine.kernel] += node.host.slots;
    const Topology topology = topology_of(hosts_);
    Rank rank = 0;
    for (HostPlan& node : hosts_) {
      Environment::Values shared{{std::string(net::kAddressVariable), node.rendezvous},
                                 {std::string(net::kTokenVariable), spec_.token}};
      // By default, every rank would start a compute thread for every core.
      if (topology.size() > 1 && !spec_.environment.contains("OMP_NUM_THREADS")) {
        const int share = node.info.processors / ranks_on_kernel[node.info.machine.kernel];
        shared.emplace("OMP_NUM_THREADS", to_text(std::max(share, 1)));
      }
      const net::Endpoint store{
          hosts_.size() == 1 ? "127.0.0.1" : net::Endpoint::parse(node.rendezvous).host,
          hosts_.front().info.store_port};
      node.start.first_rank = rank;
      for (; rank < node.start.first_rank + node.host.slots; ++rank) {
        Environment::Values& variables = node.start.ranks.emplace_back(shared);
        variables.merge(place_variables(topology, rank));
        variables.merge(torch_variables(topology, rank, store, spec_.environment));
      }
    }
  }

  void plan_mpirun() {
    const std::string given = join(options_.mpirun_arguments, " ");
    std::vector<std::string> slots;
    Rank ranks = 0;
    for (HostPlan& node : hosts_) {
      node.start.use_mpi = true;
      if (node.host.is_local) agents_.remove_at_end(MpiFolders(spec_, node.start));
      node.start.mpirun_arguments = options_.mpirun_arguments;
      slots.push_back(concat(node.info.host_name, ":", node.host.slots));
      ranks += node.host.slots;
    }
    if (is_one_machine()) slots = {concat("localhost:", ranks)};

    std::vector<std::string>& command = hosts_.front().start.mpirun;
    // --leave-session-attached keeps the daemons as children of the agents.
    command = {"mpirun", "--leave-session-attached", "-np", to_text(ranks), "-H", join(slots, ",")};
    if (given.find("-map-by") == std::string::npos) {
      command.insert(command.end(), {"--map-by", "slot"});
    }
    if (given.find("-bind-to") == std::string::npos) {
      command.insert(command.end(), {"--bind-to", "none"});
    }
    for (const auto& words : {options_.mpirun_arguments, rank_placeholder_command()}) {
      command.insert(command.end(), words.begin(), words.end());
    }
  }

  [[nodiscard]] std::string describe_transports(bool use_mpi, const std::string& mpi_error) const {
    std::string mpi = concat("Open MPI ", hosts_.front().info.mpi_version);
    if (settings_.transport == TransportKind::mpi) return mpi;
    if (settings_.transport == TransportKind::tcp) return "TCP";
    if (hosts_.size() == 1) return "shared memory";
    const bool over_mpi = use_mpi && settings_.transport == TransportKind::automatic;
    return concat("shared memory within hosts and ", over_mpi ? mpi : "TCP", " between them",
                  mpi_error.empty() ? "" : concat(" (not Open MPI: ", mpi_error, ")"));
  }

  const JobContext& context_;
  const JobSpec& spec_;
  AgentPool& agents_ = context_.agents;
  const Options& options_ = context_.options;
  const Settings& settings_ = context_.settings;
  std::vector<HostPlan> hosts_;
};

}  // namespace

Topology topology_of(const std::vector<HostPlan>& plans) {
  Hosts hosts;
  for (const HostPlan& node : plans) hosts.push_back(node.host);
  return Topology(host_of_each_rank(hosts));
}

Plan probe_hosts(const JobContext& context, const JobSpec& spec) {
  return HostProber(context, spec).run();
}

}  // namespace roundel::launcher
