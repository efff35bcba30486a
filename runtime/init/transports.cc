#include "runtime/init/transports.h"

#include <map>

#include "net/bootstrap/mesh.h"
#include "ops/cuda/gpu.h"
#include "ops/transport/shm/shm_transport.h"
#include "ops/transport/tcp/tcp_transport.h"

namespace roundel {
namespace {

/// If MPI or TCP is forced, each rank counts as a separate host so that shared memory is unused.
std::vector<RankLocation> locate_ranks(const Job& job) {
  const bool is_network_only =
      job.settings.transport == TransportKind::mpi || job.settings.transport == TransportKind::tcp;
  std::map<std::string_view, RankLocation> next;
  std::vector<RankLocation> locations;
  for (Rank rank = 0; rank < job.topology.size(); ++rank) {
    if (is_network_only) next.clear();
    RankLocation& location = next.try_emplace(job.topology.host(rank), rank, 0).first->second;
    locations.push_back(location);
    ++location.local_rank;
  }
  return locations;
}

std::unique_ptr<ShmTransport> open_memory(net::Bootstrap& bootstrap, const Job& job,
                                          const std::vector<RankLocation>& locations) {
  const RankLocation mine = locations[static_cast<std::size_t>(job.launch_info.rank)];
  std::vector<Rank> local_ranks = ranks_below(job.topology.size());
  std::erase_if(local_ranks, [&](Rank rank) {
    return locations[static_cast<std::size_t>(rank)].host != mine.host;
  });
  const File memory = net::share_file_on_host(
      bootstrap, local_ranks, mine.local_rank == 0 ? shm::Segment::create() : File());
  return std::make_unique<ShmTransport>(
      memory, ShmTransport::Options{.rank = mine.local_rank,
                                    .ranks = static_cast<Rank>(local_ranks.size()),
                                    .job_size = job.topology.size(),
                                    .staging_bytes = job.settings.staging_bytes,
                                    .spin = job.spin});
}

bool chooses_mpi(const Job& job, const MpiStart& mpi) {
  const Log log(job.settings.log, job.launch_info.rank);
  const TransportKind requested = job.settings.transport;
  if (requested == TransportKind::shm) {
    throw invalid_argument("ROUNDEL_CPU_OPERATIONS is shm, but the job is on several hosts");
  }
  if (requested == TransportKind::mpi && !mpi.unavailable_reason().empty()) {
    throw invalid_argument("ROUNDEL_CPU_OPERATIONS is mpi, but ", mpi.unavailable_reason());
  }
  if (requested == TransportKind::mpi || requested == TransportKind::automatic) {
    if (mpi.unavailable_reason().empty()) return true;
    if (job.launch_info.mpi != net::MpiLauncher::none && job.launch_info.rank == kCoordinatorRank) {
      log.warning(concat("data goes between hosts over TCP, not MPI: ", mpi.unavailable_reason()));
    }
  }
  return false;
}

/// Connects each host's first rank to that of the host before, so that init reports a network in
/// which the hosts reach only rank 0. All other connections are made when they are first used.
void connect_hosts(TcpTransport& transport, net::Bootstrap& bootstrap, const HostLayout& layout) {
  const auto [host, index] =
      layout.positions[static_cast<std::size_t>(bootstrap.launch_info().rank)];
  if (host == 0 || index != 0) return;
  const auto peer = static_cast<Rank>(layout.hosts[host - 1].front());
  const std::string attempts =
      transport.connect(peer, bootstrap.timeout(), [&] { bootstrap.check(); });
  if (!attempts.empty()) throw net::connection_error(bootstrap, peer, attempts);
}

std::unique_ptr<Transport> open_tcp(net::Bootstrap& bootstrap, const Job& job,
                                    const HostLayout& layout) {
  net::Bootstrap::Listener listener = bootstrap.listen();
  const std::string table = bootstrap.broadcast(join(bootstrap.gather(listener.addresses), " "));
  auto transport = std::make_unique<TcpTransport>(
      TcpTransport::Options{.rank = job.launch_info.rank,
                            .listener = std::move(listener.socket),
                            .addresses = split(table, ' '),
                            .credentials = net::credentials_of(bootstrap),
                            .spin = job.spin},
      job.settings);
  connect_hosts(*transport, bootstrap, layout);
  return transport;
}

}  // namespace

Fabric open_transports(net::Bootstrap& bootstrap, const Job& job, MpiStart& mpi) {
  Fabric fabric{.locations = locate_ranks(job), .deterministic = job.settings.deterministic};
  fabric.global_layout = {fabric.locations, job.sets.at(0)->ranks, job.launch_info.rank};
  fabric.memory = open_memory(bootstrap, job, fabric.locations);
  if (fabric.global_layout.hosts.size() == 1) return fabric;
  fabric.network = chooses_mpi(job, mpi) ? mpi.open_transport(bootstrap, job)
                                         : open_tcp(bootstrap, job, fabric.global_layout);
  Log(job.settings.log, job.launch_info.rank)
      .info(concat("the network transport is ", fabric.network->name()));
  return fabric;
}

bool has_mpi_plugin() {
  return mpi::Library::is_built();
}

int nccl_plugin_version() {
  return cuda::Gpu::built_version();
}

}  // namespace roundel
