#include "ops/transport/mpi/mpi_transport.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/wire.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

/// The number of aborts after which one init's tags reach those of the next init. It is odd, so
/// that successive inits use every tag before one repeats.
constexpr std::uint64_t kEpochsPerGeneration = 4099;
/// More than for TCP, because each large MPI message begins with a handshake.
constexpr std::size_t kMpiCapacity = std::size_t{2} << 20;
constexpr Duration kSpin = 20us;

}  // namespace

MpiTransport::MpiTransport(mpi::Library& library, const Settings& settings, Rank ranks,
                           std::uint32_t generation)
    : Transport(settings, ranks, kMpiCapacity, kSpin),
      library_(library),
      epochs_in_tags_((static_cast<std::uint64_t>(library.plugin().max_tag()) + 1) /
                      static_cast<std::uint64_t>(Lane::count)),
      first_epoch_(generation * kEpochsPerGeneration) {
  if (const Timeout limit = silence_limit()) {
    link_monitor_.emplace(library.plugin(), mpi_tag(Lane::ping), mpi_tag(Lane::answer), *limit);
  }
}

MpiTransport::~MpiTransport() {
  free_finished_orphans();
  for (Orphan& orphan : orphans_) library_.leak(std::move(orphan.staging));
}

void MpiTransport::send(Transfer& transfer) {
  mpi::check(library_.plugin().isend(transfer.pieces.front().iov_base,
                                     static_cast<int>(transfer.size), transfer.peer,
                                     mpi_tag(static_cast<Lane>(transfer.tag)), transfer.request));
  pending_.push_back({&transfer, /*is_receive=*/false});
}

void MpiTransport::receive(Transfer& transfer) {
  mpi::check(library_.plugin().irecv(transfer.pieces.front().iov_base,
                                     static_cast<int>(transfer.size), transfer.peer,
                                     mpi_tag(static_cast<Lane>(transfer.tag)), transfer.request));
  pending_.push_back({&transfer, /*is_receive=*/true});
}

void MpiTransport::abandon() noexcept {
  for (const auto& [transfer, is_receive] : std::exchange(pending_, {})) {
    if (transfer->request == nullptr) continue;  // It has completed with an error.
    if (is_receive) library_.plugin().cancel(transfer->request);
    orphans_.push_back({transfer->request, transfer->staging});
  }
  free_finished_orphans();
}

bool MpiTransport::test(Transfer& transfer) {
  int size = 0;
  mpi::check(library_.plugin().test(transfer.request, size));
  if (transfer.request != nullptr) return false;
  const auto pending = std::ranges::find(pending_, &transfer, &Pending::transfer);
  const bool is_receive = pending->is_receive;
  pending_.erase(pending);
  if (is_receive && std::cmp_not_equal(size, transfer.size)) {
    if (transfer.tag == Tag::data) {
      throw wire::malformed(concat("rank ", transfer.peer, " sent an unexpected message"));
    }
    transfer.size = static_cast<std::size_t>(size);
  }
  return transfer.is_done = true;
}

/// MPI makes progress only inside its calls, and its waits cannot be interrupted. So this polls, at
/// intervals that add a few percent to the wait at most.
void MpiTransport::sleep(Duration waited, Duration /*limit*/) {
  if (waited >= 2ms) std::this_thread::sleep_for(std::min<Duration>(waited / 32, 1ms));
}

std::vector<Transport::LostLink> MpiTransport::find_lost_links() {
  const Timeout limit = silence_limit();
  std::vector<LostLink> lost;
  for (const Pending& pending : pending_) {
    const Rank peer = pending.transfer->peer;
    if (link_monitor_ && limit && link_monitor_->silence_of(peer) >= *limit) {
      lost.push_back({peer, concat("its MPI messages have gone unanswered for ", *limit)});
    }
  }
  return lost;
}

int MpiTransport::mpi_tag(Lane lane) const {
  const auto epoch_in_tag = static_cast<int>((first_epoch_ + epoch()) % epochs_in_tags_);
  return epoch_in_tag * static_cast<int>(Lane::count) + static_cast<int>(lane);
}

void MpiTransport::free_finished_orphans() {
  int size = 0;
  for (Orphan& orphan : orphans_) library_.plugin().test(orphan.request, size);
  std::erase_if(orphans_, [](const Orphan& orphan) { return orphan.request == nullptr; });
}

}  // namespace roundel
