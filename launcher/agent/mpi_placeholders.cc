#include "launcher/agent/stand_ins.h"

#include "base/limits.h"
#include "base/processors.h"
#include "launcher/common/protocol.h"
#include "net/authentication.h"
#include "net/bootstrap/launch_info.h"
#include "net/machine.h"

namespace roundel::launcher {
namespace {

/// Returns whether there was an agent to take it, once that has hung up.
bool run_errand(const Environment& environment, const std::string& door, const Errand& errand) {
  net::EventLoop loop;
  net::Connector connector(loop, {net::Address::parse(environment.text(kSocketsVariable) + door)},
                           {environment.text(net::kTokenVariable), door});
  net::Waiter waiter(loop, std::chrono::seconds(5));
  std::optional<net::Connection> line;
  while (!(line = connector.advance())) {
    if (!waiter.wait()) return false;
  }
  line->send(encode(errand), waiter);
  for (line->read(); !line->has_hung_up(); line->read()) loop.wait(std::chrono::hours(1));
  return true;
}

}  // namespace

std::string seat_door(Rank rank) {
  return concat("-seat-", rank);
}

std::vector<std::string> seat_command() {
  return {"/bin/sh", "-c", concat("exec $", kStandInVariable, " ", kSeatFlag)};
}

int run_seat() {
  const Environment environment = Environment::current();
  const Variable number{"OMPI_COMM_WORLD_RANK", environment.text("OMPI_COMM_WORLD_RANK")};
  const auto rank = static_cast<Rank>(number.integer(0, limits::kRanks));
  if (run_errand(environment, seat_door(rank), Seat{environment.values(), allowed_processors()})) {
    return 0;
  }
  throw invalid_argument("mpirun has put rank ", rank, " on ", net::host_name(),
                         ", where it does not belong. --mpi-args cannot change the placement");
}

int run_shell(std::span<const std::string> arguments) {
  if (arguments.empty()) throw invalid_argument("mpirun has named no host");
  const Daemon daemon{arguments.front(), join(arguments.subspan(1), " ")};
  return run_errand(Environment::current(), std::string(kShellDoor), daemon) ? 0 : 1;
}

}  // namespace roundel::launcher
