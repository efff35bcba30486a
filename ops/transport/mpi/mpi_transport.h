#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/transport/mpi/library.h"
#include "ops/transport/mpi/link_monitor.h"
#include "ops/transport/transport.h"

namespace roundel {

/// The transport over MPI's nonblocking point-to-point messages.
///
/// MPI cannot cancel a send, or a receive that has begun. It may use their memory at any later
/// time, so all messages go through staging buffers, and never through a tensor.
class MpiTransport final : public Transport {
 public:
  /// `library` must already have the communicator of the job's ranks. `generation` is the same on
  /// all ranks and different for each init. It keeps out an earlier init's messages.
  MpiTransport(mpi::Library& library, const Settings& settings, Rank ranks,
               std::uint32_t generation);
  ~MpiTransport() override;

  [[nodiscard]] std::string_view name() const override { return "MPI"; }
  [[nodiscard]] bool releases_buffers_on_abandon() const override { return false; }
  void send(Transfer& transfer) override;
  void receive(Transfer& transfer) override;
  void abandon() noexcept override;
  /// Waits poll, so there is nothing to wake.
  void wake() override {}

 private:
  /// Each epoch has these MPI tags. The first two are the values of `Tag`.
  enum class Lane : std::uint8_t { data, ballot, ping, answer, count };

  struct Pending {
    Transfer* transfer;
    bool is_receive;
  };

  /// An abandoned transfer, whose buffer MPI may use until the request completes.
  struct Orphan {
    mpi::Plugin::Request request;
    StagingBuffer staging;
  };

  bool test(Transfer& transfer) override;
  void sleep(Duration waited, Duration limit) override;
  std::vector<LostLink> find_lost_links() override;

  [[nodiscard]] int mpi_tag(Lane lane) const;
  void free_finished_orphans();

  mpi::Library& library_;
  std::uint64_t epochs_in_tags_;
  std::uint64_t first_epoch_;
  std::vector<Pending> pending_;
  std::vector<Orphan> orphans_;
  /// Empty if there is no peer timeout.
  std::optional<mpi::LinkMonitor> link_monitor_;
};

}  // namespace roundel
