#include "ops/transport/mpi/mpi_transport.h"

#include <algorithm>
#include <set>
#include <thread>
#include <utility>

#include "base/thread.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

/// The number of aborts after which one init's tags reach those of the next init. It is odd, so
/// that successive inits use every tag before one repeats.
constexpr std::uint64_t kEpochsPerGeneration = 4099;

}  // namespace

MpiTransport::MpiTransport(mpi::Library& library, Topology topology, const Settings& settings,
                           std::uint32_t generation)
    : Transport(settings.staging_bytes, kNetworkCapacity, topology.size()),
      library_(library),
      topology_(std::move(topology)),
      deadline_(settings.stall_deadline),
      tags_(static_cast<std::uint64_t>(library.plugin().max_tag()) + 1),
      epoch_(generation * kEpochsPerGeneration) {}

std::byte* MpiTransport::begin_round(const WaitCallback& /*on_wait*/) {
  throw_if_interrupted();
  buffer_.resize(3 * capacity());
  return buffer_.data();
}

void MpiTransport::post(std::span<const Transfer> sends, std::span<Transfer> receives) {
  mpi::Plugin& plugin = library_.plugin();
  const auto tag = static_cast<int>(epoch_ % tags_);
  in_flight_ = true;
  std::byte* inbox = buffer_.data() + capacity();
  for (Transfer& transfer : receives) {
    mpi::check(plugin.irecv(inbox, static_cast<int>(transfer.size), transfer.peer, tag));
    transfer.data = std::exchange(inbox, inbox + transfer.size);
  }
  for (const Transfer& transfer : sends) {
    const std::byte* data = buffer_.data() + transfer.offset;
    mpi::check(plugin.isend(data, static_cast<int>(transfer.size), transfer.peer, tag));
  }
}

void MpiTransport::await(std::span<Transfer> receives, const WaitCallback& on_wait) {
  const auto is_done = [&] {
    bool done = false;
    mpi::check(library_.plugin().test(done));
    return done;
  };
  // Poll, because MPI makes progress only inside its calls and its waits cannot be interrupted.
  Stopwatch watch;
  for (Duration spin = 2ms; !spin_until(spin, is_done); spin = 20us) {
    throw_if_interrupted();
    on_wait();
    const Duration waited = watch.elapsed();
    if (deadline_ && waited >= *deadline_) throw timeout_error(receives);
    std::this_thread::sleep_for(std::min<Duration>(waited / 32, 1ms));
  }
  in_flight_ = false;
}

void MpiTransport::rewind() {
  abandon();
  ++epoch_;
  set_interrupted(false);
}

void MpiTransport::abandon() {
  if (!std::exchange(in_flight_, false)) return;
  library_.plugin().abandon();
  library_.leak(std::exchange(buffer_, {}));
}

Error MpiTransport::timeout_error(std::span<const Transfer> receives) const {
  std::set<Rank> senders;
  for (const Transfer& transfer : receives) senders.insert(transfer.peer);
  const std::vector<Rank> ranks(senders.begin(), senders.end());
  return {ErrorCode::peer,
          concat("its MPI messages", ranks.empty() ? "" : " from " + topology_.name(ranks),
                 " did not arrive within ", deadline_.value_or(0s)),
          ranks};
}

}  // namespace roundel
