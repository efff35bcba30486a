#pragma once

#include <cstdint>
#include <vector>

#include "ops/transport/mpi/library.h"
#include "ops/transport/transport.h"
#include "process_sets/topology.h"

namespace roundel {

/// The transport that sends every parcel as an MPI message.
///
/// It uses no MPI collective. Those cannot be cancelled and never notice a dead peer, whereas a
/// rank can walk away from nonblocking messages, provided that they only touch its own buffers.
class MpiTransport final : public Transport {
 public:
  struct Options {
    /// 0 for the default.
    std::size_t staging_bytes = 0;
    /// The same on all ranks, and different for each init, whose stray messages it keeps apart.
    std::uint32_t generation = 0;
    /// How long a round may take. MPI never reports a link that has been cut.
    Timeout deadline;
  };

  /// The job's ranks must have joined `library`.
  MpiTransport(mpi::Library& library, Topology topology, const Options& options);
  ~MpiTransport() override { abandon(); }

  std::byte* begin_round(const WaitCallback& on_wait) override;
  void post(std::span<const Parcel> sends, std::span<Parcel> receives) override;
  void await(std::span<Parcel> receives, const WaitCallback& on_wait) override;
  void end_round() override {}
  void interrupt() override { set_interrupted(true); }
  void rewind() override;

 private:
  /// Leaves unfinished messages, and their memory, to MPI.
  void abandon();
  [[nodiscard]] Error overdue(std::span<const Parcel> receives) const;

  mpi::Library& library_;
  Topology topology_;
  Timeout deadline_;
  bool in_flight_ = false;
  std::uint64_t tags_;
  /// Grows with each rewind, so that messages from before it match no later receive.
  std::uint64_t epoch_;
  /// The outbox, then room for what arrives.
  std::vector<std::byte> buffer_;
};

}  // namespace roundel
