#include "runtime/init/mpi_start.h"

#include <utility>

#include "net/authentication.h"
#include "net/machine.h"
#include "ops/transport/mpi/mpi_transport.h"

namespace roundel {

MpiStart::MpiStart(const Environment& environment, net::Invitation invitation, Timeout timeout,
                   mpi::Library*& library)
    : invitation_(std::move(invitation)), timeout_(timeout), library_(library) {
  if (invitation_.mpi != net::MpiLauncher::open_mpi) {
    obstacle_ = invitation_.mpi == net::MpiLauncher::other
                    ? "the ranks come from another MPI, and Roundel's plugin is for Open MPI"
                    : "mpirun has not started the ranks. Use `roundelrun --mpi`";
    return;
  }
  try {
    if (library_ == nullptr) library_ = new mpi::Library(environment);
  } catch (const Error& error) {
    obstacle_ = concat("on ", invitation_.host, ", ", error.what());
  }
}

void MpiStart::arrange_meeting(net::Attendance& attendance, const Settings& settings) {
  if (!obstacle_.empty() || !start_here(attendance.pulse)) {
    throw Error(ErrorCode::system,
                concat("the hosts cannot find each other without MPI: ", obstacle_));
  }
  library_->join(invitation_.launcher_ranks, with_deadline(attendance.pulse));

  std::string notice;
  if (invitation_.rank == kCoordinatorRank) {
    attendance.listener = net::listen_at(net::any_address(0));
    std::vector<net::Address> addresses = net::reachable_addresses(settings.interfaces);
    const std::uint16_t port = net::Address::of(attendance.listener).port();
    for (net::Address& address : addresses) address = address.with_port(port);
    notice = concat(net::random_token(), " ", join(addresses, ","));
  }
  const auto words = split(library_->broadcast(notice, with_deadline(attendance.pulse)), ' ');
  attendance.invitation.token = words.at(0);
  attendance.invitation.address = words.at(1);
}

void MpiStart::start(net::Meeting& meeting) {
  // MPI_Init waits for all ranks, so none begins unless all can.
  pool_obstacles(meeting);
  if (!obstacle_.empty()) return;
  start_here([&] { meeting.check(); });
  if (!is_multithreaded().value_or(false)) {
    obstacle_ = "the program has initialised MPI with less than MPI_THREAD_MULTIPLE";
  }
  pool_obstacles(meeting);
}

std::optional<bool> MpiStart::is_multithreaded() const {
  return world_ ? std::optional(world_->multithreaded) : std::nullopt;
}

std::unique_ptr<Plane> MpiStart::open_plane(net::Meeting& meeting, const Job& job) {
  library_->join(invitation_.launcher_ranks, with_deadline([&] { meeting.check(); }));
  return std::make_unique<MpiPlane>(*library_, job.topology,
                                    MpiPlane::Options{.staging_bytes = job.settings.staging_bytes,
                                                      .generation = meeting.generation(),
                                                      .deadline = job.settings.stall_deadline});
}

Pulse MpiStart::with_deadline(const Pulse& pulse) const {
  return [pulse, timeout = timeout_, watch = Stopwatch()]() mutable {
    pulse();
    if (!timeout || watch.elapsed() < *timeout) return;
    throw Error(ErrorCode::system,
                concat("MPI did not start within ", *timeout, ". It waits for every rank to call ",
                       "init, and for its hosts to reach each other"));
  };
}

bool MpiStart::start_here(const Pulse& pulse) {
  const mpi::Plugin::World world = library_->start(with_deadline(pulse));
  world_ = world;
  const Rank rank = invitation_.launcher_ranks.at(static_cast<std::size_t>(invitation_.rank));
  if (world.rank == rank && world.size > std::ranges::max(invitation_.launcher_ranks)) return true;
  obstacle_ = concat("MPI knows rank ", rank, " as rank ", world.rank, " of ", world.size,
                     ", so its library and its launcher do not belong together");
  return false;
}

void MpiStart::pool_obstacles(net::Meeting& meeting) {
  for (const std::string& obstacle : meeting.pool(std::exchange(obstacle_, ""))) {
    if (obstacle_.empty()) obstacle_ = obstacle;
  }
}

}  // namespace roundel
