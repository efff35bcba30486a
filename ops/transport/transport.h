#pragma once

#include <sys/uio.h>

#include <atomic>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/ids.h"
#include "base/non_movable.h"
#include "base/settings.h"
#include "base/time.h"
#include "ops/transport/staging.h"

namespace roundel {

/// A ballot may be abandoned and never received, so ballots are matched apart from data.
enum class Tag : std::uint8_t { data, ballot };

/// Replaces `kWaitPeriod` in a vote, where a caller's timeout may be far shorter than that.
inline constexpr Duration kVoteWaitPeriod = std::chrono::milliseconds(5);

/// One send or receive. It must stay at its address until it is done or abandoned.
struct Transfer {
  Rank peer = 0;
  Tag tag = Tag::data;
  boost::container::small_vector<iovec, 1> pieces;
  /// The sum of the pieces, which is never 0. A shorter ballot that arrives lowers it.
  std::size_t size = 0;
  /// The staging buffer in which the pieces lie, or null if they are in the caller's memory.
  StagingBuffer staging;

  // The transport sets these.
  bool is_done = false;
  void* request = nullptr;
};

/// Moves messages between any two ranks of a job, with many in flight. For each peer and tag, the
/// n-th receive gets that peer's n-th send. Transfers advance only while a thread is in `wait`.
///
/// One thread at a time uses a transport. Any thread may call `wake` and `interrupt`.
class Transport : NonMovable {
 public:
  /// A peer that does not answer, or whose connection has closed. It may also be dead or stopped.
  struct LostLink {
    Rank peer = 0;
    std::string symptom;
  };

  virtual ~Transport() = default;

  /// "MPI" or "TCP", for messages.
  [[nodiscard]] virtual std::string_view name() const = 0;
  /// If false, each transfer must be one piece of a staging buffer, which the transport keeps for
  /// as long as it needs after `abandon`.
  [[nodiscard]] virtual bool releases_buffers_on_abandon() const = 0;

  /// The most that an algorithm may stage for one step's sends, and likewise for its receives. It
  /// is the same on all ranks.
  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  /// At least twice the capacity.
  [[nodiscard]] std::size_t staging_bytes() const { return staging_.buffer_bytes(); }
  /// Returns a buffer of `staging_bytes`, which is free again once nobody holds it.
  StagingBuffer take_staging() { return staging_.take(); }

  virtual void send(Transfer& transfer) = 0;
  virtual void receive(Transfer& transfer) = 0;
  /// Advances all transfers until this one is done. Returns false if `gives_up` is true first.
  /// Whoever makes it true must then call `wake`.
  bool wait(Transfer& transfer, const WaitCallback& on_wait,
            const std::function<bool()>& gives_up = {});
  /// Ends all transfers that are not done. Afterwards no caller's memory is touched.
  virtual void abandon() noexcept = 0;

  /// `report` is called repeatedly during a wait for a lost link. The wait goes on, because only
  /// the coordinator can tell a broken link from a dead or frozen peer.
  void on_lost_link(std::function<void(LostLink)> report) { report_ = std::move(report); }

  virtual void wake() = 0;
  /// Makes current and later waits throw, until `rewind`.
  void interrupt();
  /// Makes later receives skip all messages sent so far. Every rank must call this before any rank
  /// sends again.
  void rewind();

 protected:
  /// A wait polls for `spin` before each sleep.
  Transport(const Settings& settings, Rank ranks, std::size_t default_capacity, Duration spin);

  /// How long a link may be silent. The rest of the peer timeout is for the coordinator's check.
  [[nodiscard]] Timeout silence_limit() const { return silence_limit_; }
  /// The number of rewinds, which is the same on all ranks.
  [[nodiscard]] std::uint32_t epoch() const { return epoch_; }

 private:
  /// Advances the transfers without blocking, and returns whether this one is done.
  virtual bool test(Transfer& transfer) = 0;
  /// Blocks for at most `limit`, or until `test` may make progress.
  virtual void sleep(Duration waited, Duration limit) = 0;
  /// Checks the peers of the unfinished transfers.
  virtual std::vector<LostLink> find_lost_links() = 0;

  std::size_t capacity_;
  Duration spin_;
  Timeout silence_limit_;
  StagingPool staging_;
  std::function<void(LostLink)> report_;
  std::uint32_t epoch_ = 0;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace roundel
