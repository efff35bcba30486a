#include "runtime/init/transports.h"

#include <map>

#include "net/bootstrap/mesh.h"
#include "ops/transport/shm/shm_transport.h"
#include "ops/transport/tcp/tcp_transport.h"

namespace roundel {
namespace {

/// If a network plane is to carry everything, each rank counts as a host of its own.
std::vector<Fabric::Seat> seat_ranks(const Job& job) {
  const bool apart = job.settings.plane == PlaneKind::mpi || job.settings.plane == PlaneKind::tcp;
  std::map<std::string_view, Fabric::Seat> next;
  std::vector<Fabric::Seat> seats;
  for (Rank rank = 0; rank < job.topology.size(); ++rank) {
    if (apart) next.clear();
    Fabric::Seat& seat = next.try_emplace(job.topology.host(rank), rank, 0).first->second;
    seats.push_back(seat);
    ++seat.local_rank;
  }
  return seats;
}

std::unique_ptr<ShmPlane> open_memory(net::Meeting& meeting, const Job& job,
                                      const std::vector<Fabric::Seat>& seats) {
  const Fabric::Seat mine = seats[static_cast<std::size_t>(job.invitation.rank)];
  std::vector<Rank> neighbours = ranks_below(job.topology.size());
  std::erase_if(neighbours,
                [&](Rank rank) { return seats[static_cast<std::size_t>(rank)].host != mine.host; });
  const File memory = net::share_with_neighbours(
      meeting, neighbours, mine.local_rank == 0 ? shm::Segment::create() : File());
  return std::make_unique<ShmPlane>(memory,
                                    ShmPlane::Options{.rank = mine.local_rank,
                                                      .ranks = static_cast<Rank>(neighbours.size()),
                                                      .job_size = job.topology.size(),
                                                      .staging_bytes = job.settings.staging_bytes,
                                                      .spin = job.spin});
}

std::unique_ptr<Plane> open_network(net::Meeting& meeting, const Job& job, MpiStart& mpi) {
  const Log log(job.settings.log, job.invitation.rank);
  const PlaneKind wish = job.settings.plane;
  if (wish == PlaneKind::shm) {
    throw invalid_argument("ROUNDEL_CPU_OPERATIONS is shm, but the job is on several hosts");
  }
  if (wish == PlaneKind::mpi && !mpi.obstacle().empty()) {
    throw invalid_argument("ROUNDEL_CPU_OPERATIONS is mpi, but ", mpi.obstacle());
  }
  if (wish == PlaneKind::mpi || wish == PlaneKind::automatic) {
    if (mpi.obstacle().empty()) {
      log.info("the network plane is MPI");
      return mpi.open_plane(meeting, job);
    }
    if (job.invitation.mpi != net::MpiLauncher::none && job.invitation.rank == kCoordinatorRank) {
      log.warning(concat("data goes between hosts over TCP, not MPI: ", mpi.obstacle()));
    }
  }
  log.info("the network plane is TCP");
  return std::make_unique<TcpPlane>(net::connect_all(meeting, job.settings.interfaces),
                                    job.topology,
                                    TcpPlane::Options{.staging_bytes = job.settings.staging_bytes,
                                                      .spin = job.spin,
                                                      .peer_timeout = job.settings.peer_timeout});
}

}  // namespace

Fabric open_planes(net::Meeting& meeting, const Job& job, MpiStart& mpi) {
  Fabric fabric{.seats = seat_ranks(job), .deterministic = job.settings.deterministic};
  std::unique_ptr<ShmPlane> memory = open_memory(meeting, job, fabric.seats);
  fabric.segment = &memory->segment();
  fabric.memory = std::move(memory);
  if (std::ranges::max(fabric.seats, {}, &Fabric::Seat::host).host != 0) {
    fabric.network = open_network(meeting, job, mpi);
  }
  return fabric;
}

}  // namespace roundel
