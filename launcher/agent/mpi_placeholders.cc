#include "launcher/agent/mpi_placeholders.h"

#include "base/limits.h"
#include "base/process_limits.h"
#include "launcher/common/protocol.h"
#include "net/authentication.h"
#include "net/bootstrap/launch_info.h"

namespace roundel::launcher {
namespace {

/// Sends `message` and waits for the agent to disconnect. Returns false if no agent listens.
bool send_to_agent(const Environment& environment, const std::string& service,
                   const PlaceholderMessage& message) {
  net::EventLoop loop;
  const auto address = net::Address::parse(environment.text(kSocketsVariable) + service);
  net::Connector connector(loop, {address}, {environment.text(net::kTokenVariable), service});
  net::Waiter waiter(loop, std::chrono::seconds(5));
  std::optional<net::Connection> agent = connector.connect(waiter);
  if (!agent) return false;
  agent->send(encode(message), waiter);
  for (agent->read(); !agent->has_hung_up(); agent->read()) loop.wait(std::chrono::hours(1));
  return true;
}

}  // namespace

std::string rank_service(Rank rank) {
  return concat("-rank-", rank);
}

std::vector<std::string> rank_placeholder_command() {
  return {"/bin/sh", "-c", concat("exec $", kPlaceholderVariable, " ", kRankPlaceholderFlag)};
}

int run_rank_placeholder() {
  const Environment environment = Environment::current();
  const Variable number{"OMPI_COMM_WORLD_RANK", environment.text("OMPI_COMM_WORLD_RANK")};
  const auto rank = static_cast<Rank>(number.integer(0, limits::kRanks));
  const MpiSlot slot{environment.values(), allowed_processors()};
  if (send_to_agent(environment, rank_service(rank), slot)) return 0;
  throw invalid_argument("mpirun has put rank ", rank, " on ", net::host_name(),
                         ", where it does not belong. --mpi-args cannot change the placement");
}

int run_shell_placeholder(std::span<const std::string> arguments) {
  if (arguments.empty()) throw invalid_argument("mpirun has named no host");
  const StartDaemon daemon{arguments.front(), join(arguments.subspan(1), " ")};
  return send_to_agent(Environment::current(), std::string(kShellService), daemon) ? 0 : 1;
}

}  // namespace roundel::launcher
