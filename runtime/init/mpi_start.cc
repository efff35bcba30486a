#include "runtime/init/mpi_start.h"

#include <unistd.h>

#include <utility>

#include "net/authentication.h"
#include "net/machine.h"
#include "ops/transport/mpi/mpi_transport.h"

namespace roundel {

MpiStart::MpiStart(const Environment& environment, net::LaunchInfo launch_info,
                   const Settings& settings, mpi::Library*& library)
    : launch_info_(std::move(launch_info)), timeout_(settings.start_timeout), library_(library) {
  if (launch_info_.mpi != net::MpiLauncher::open_mpi) {
    unavailable_reason_ =
        launch_info_.mpi == net::MpiLauncher::other
            ? "the ranks come from another MPI, and Roundel's plugin is for Open MPI"
            : "mpirun has not started the ranks. Use `roundelrun --mpi`";
    return;
  }
  // Other launchers, such as srun, offer PMIx to every program. If their version of it does not
  // suit the installed Open MPI, MPI_Init aborts the job. Even loading Open MPI would hide the
  // symbols of another MPI that the program loads later.
  constexpr const char* kNotRequested =
      "mpirun has not started the ranks, so MPI needs ROUNDEL_INITIALIZE_MPI=1";
  const bool is_requested = environment.find("OMPI_COMM_WORLD_SIZE") || settings.initialize_mpi ||
                            settings.transport == TransportKind::mpi;
  if (!is_requested && !mpi::Library::is_loaded()) {
    unavailable_reason_ = kNotRequested;
    return;
  }
  try {
    if (library_ == nullptr) library_ = new mpi::Library(environment);
  } catch (const Error& error) {
    unavailable_reason_ = concat("on ", launch_info_.host, ", ", error.what());
    return;
  }
  using Callers = mpi::Plugin::Callers;
  const Callers callers = library_->plugin().allowed_callers();
  if (callers == Callers::another_thread) {
    unavailable_reason_ = "the program has initialised MPI for use by another thread only";
  }
  if (!is_requested && callers == Callers::not_initialized) unavailable_reason_ = kNotRequested;
}

void MpiStart::set_up_rendezvous(net::RendezvousOptions& rendezvous) {
  if (!unavailable_reason_.empty() || !initialize(rendezvous.on_wait)) {
    throw Error(ErrorCode::system,
                concat("the hosts cannot find each other without MPI: ", unavailable_reason_));
  }
  library_->use_communicator(launch_info_.launcher_ranks, with_deadline(rendezvous.on_wait));

  std::string announcement;
  if (launch_info_.rank == kCoordinatorRank) {
    rendezvous.listener = net::listen_at(net::any_address(0));
    const std::uint16_t port = net::Address::of(rendezvous.listener).port();
    const auto addresses = net::local_endpoints(rendezvous.interfaces, port);
    announcement = concat(net::random_token(), " ", join(addresses, ","));
  }
  const auto words =
      split(library_->broadcast(announcement, with_deadline(rendezvous.on_wait)), ' ');
  rendezvous.launch_info.token = words.at(0);
  rendezvous.launch_info.address = words.at(1);
}

void MpiStart::start(net::Bootstrap& bootstrap) {
  // MPI_Init waits for all ranks, so no rank calls it unless all can.
  agree_on_availability(bootstrap);
  if (!unavailable_reason_.empty()) return;
  initialize([&] { bootstrap.check(); });
  if (!is_multithreaded().value_or(false)) {
    unavailable_reason_ = "the program has initialised MPI with less than MPI_THREAD_MULTIPLE";
  }
  agree_on_availability(bootstrap);
}

std::optional<bool> MpiStart::is_multithreaded() const {
  return world_ ? std::optional(world_->multithreaded) : std::nullopt;
}

std::unique_ptr<Transport> MpiStart::open_transport(net::Bootstrap& bootstrap, const Job& job) {
  library_->use_communicator(launch_info_.launcher_ranks,
                             with_deadline([&] { bootstrap.check(); }));
  return std::make_unique<MpiTransport>(*library_, job.settings, job.topology.size(),
                                        bootstrap.generation());
}

WaitCallback MpiStart::with_deadline(const WaitCallback& on_wait) const {
  return [on_wait, timeout = timeout_, stopwatch = Stopwatch()]() mutable {
    on_wait();
    if (!timeout || stopwatch.elapsed() < *timeout) return;
    throw Error(ErrorCode::system,
                concat("MPI did not start within ", *timeout, ". It waits for every rank to call ",
                       "init, and for its hosts to reach each other"));
  };
}

bool MpiStart::initialize(const WaitCallback& on_wait) {
  const mpi::Plugin::World world = library_->start(with_deadline(on_wait));
  world_ = world;
  const Rank rank = launch_info_.launcher_ranks.at(static_cast<std::size_t>(launch_info_.rank));
  if (world.rank == rank && world.size > std::ranges::max(launch_info_.launcher_ranks)) return true;
  unavailable_reason_ = concat("MPI knows rank ", rank, " as rank ", world.rank, " of ", world.size,
                               ", so its library and its launcher do not belong together");
  return false;
}

void MpiStart::agree_on_availability(net::Bootstrap& bootstrap) {
  for (const std::string& reason : bootstrap.gather(unavailable_reason_)) {
    if (unavailable_reason_.empty()) unavailable_reason_ = reason;
  }
  unavailable_reason_ = bootstrap.broadcast(unavailable_reason_);
}

void finalize_mpi(mpi::Library& library, Timeout timeout) {
  Stopwatch stopwatch;
  library.stop([&] {
    if (!timeout || stopwatch.elapsed() < *timeout) return;
    write_all(STDERR_FILENO, concat("roundel: some ranks have not exited within ", *timeout,
                                    " of this one, so it leaves MPI without them\n"));
    throw Error(ErrorCode::timeout, "MPI_Finalize");
  });
}

}  // namespace roundel
