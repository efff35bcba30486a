#pragma once

#include <cstdint>
#include <vector>

#include "base/settings.h"
#include "ops/transport/mpi/library.h"
#include "ops/transport/transport.h"
#include "process_sets/topology.h"

namespace roundel {

/// The transport over MPI's nonblocking point-to-point messages.
///
/// MPI collectives are not used, because they cannot be cancelled and never notice a dead peer. A
/// rank can abandon nonblocking messages, provided that they use only the transport's buffers.
class MpiTransport final : public Transport {
 public:
  /// `library` must already have the communicator of the job's ranks. `generation` is the same on
  /// all ranks and different for each init. It keeps out an earlier init's messages.
  MpiTransport(mpi::Library& library, Topology topology, const Settings& settings,
               std::uint32_t generation);
  ~MpiTransport() override { abandon(); }

  std::byte* begin_round(const WaitCallback& on_wait) override;
  void post(std::span<const Transfer> sends, std::span<Transfer> receives) override;
  void await(std::span<Transfer> receives, const WaitCallback& on_wait) override;
  void interrupt() override { set_interrupted(true); }
  void rewind() override;

 private:
  /// Cancels unfinished messages and leaks their buffer, which MPI may still access.
  void abandon();
  [[nodiscard]] Error timeout_error(std::span<const Transfer> receives) const;

  mpi::Library& library_;
  Topology topology_;
  /// The timeout of a round, which is needed because MPI never reports a broken link.
  Timeout deadline_;
  bool in_flight_ = false;
  std::uint64_t tags_;
  /// Selects the tag. `rewind` increments it, so that older messages match no later receive.
  std::uint64_t epoch_;
  /// The outbox, followed by the receive buffer.
  std::vector<std::byte> buffer_;
};

}  // namespace roundel
