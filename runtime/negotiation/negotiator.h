#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "controller/client.h"
#include "controller/coordinator.h"
#include "controller/relay/router.h"
#include "controller/relay/uplink.h"
#include "net/control_loop.h"
#include "runtime/init/job.h"
#include "runtime/negotiation/burst.h"
#include "runtime/profiling/recorder.h"

namespace roundel {

/// What happens to the other ranks when rank 0 shuts down.
enum class ShutdownMode : std::uint8_t {
  /// The job ends.
  shut_down,
  /// The other ranks continue, and rank 0's process coordinates them until the last has left.
  retire,
};

/// Drives the controller's state machines with a lock, a clock and the network: this rank's
/// `ControllerClient`, and on rank 0 the `Coordinator`. The thread that delivers an event also
/// sends the messages that result from it. Thread-safe.
class Negotiator final : net::ControlLoop::Listener {
 public:
  /// Called under the lock, which keeps them in order.
  struct Callbacks {
    std::function<void(std::vector<Action>)> act;
    /// Called once, when the job stops accepting operations from this rank.
    std::function<void(const Error&)> closed;
    std::function<std::optional<GpuProgress>()> take_gpu_progress;
    /// On rank 0. The answer goes to `record_state`.
    std::function<void(Rank)> ask_for_state;
  };

  /// When a request goes out.
  enum class Send : std::uint8_t {
    now,
    /// With the rest of its burst: at the next `flush`, or when the burst's timer expires.
    with_burst,
    /// The caller is about to call `flush`.
    on_flush,
  };

  Negotiator(const Job& job, net::ControlLoop& control_loop, profiling::Recorder& recorder,
             Callbacks callbacks);

  void submit(Request request, Send send, bool may_vote);
  void flush();
  /// Sends what the GPU has done since the last heartbeat, without waiting for the next one.
  void report_gpu_progress();

  /// Whether this rank would take part in a vote on such an operation.
  [[nodiscard]] bool may_vote_on(const Descriptor& descriptor) const;
  // See `ControllerClient`.
  std::optional<VoteId> begin_vote(Vote action, std::vector<Request>& ballot);
  void finish_vote(std::size_t agreed, std::vector<Batch> batches, Duration waited);
  /// Begins the vote only if `is_idle()`, which is called under the lock so that no batch can be
  /// committed in between.
  template <typename Predicate>
  std::optional<VoteId> begin_vote_on_call(Predicate is_idle) {
    const std::scoped_lock lock(mutex_);
    return is_idle() ? client_.begin_vote_on_call() : std::nullopt;
  }
  /// The fabric is woken when this changes during a vote.
  [[nodiscard]] const std::atomic<VoteAdvice>& vote_advice() const { return vote_advice_; }

  /// Applies a function to the client, then sends the messages and posts the actions that result.
  template <typename Event>
  void update(Event event) {
    const std::scoped_lock lock(mutex_);
    event(client_);
    progress();
  }

  /// Applies a function to the client without changing it, and returns the result.
  template <typename Question>
  auto query(Question question) {
    const std::scoped_lock lock(mutex_);
    return question(std::as_const(client_));
  }

  // Only for rank 0. See `Coordinator`.
  void record_state(Rank rank, RankState state);
  std::string describe_missing_calls();

  void leave(ShutdownMode mode);
  /// On rank 0, after it has left with `ShutdownMode::retire`: makes the others leave too.
  void end_job();
  /// Waits up to `kWaitPeriod` for this rank to finish shutting down. Returns whether it has.
  bool await_left();
  /// Likewise, but rank 0 waits for every rank.
  bool await_finished();

 private:
  /// What only rank 0 has.
  struct CoordinatorSide {
    CoordinatorSide(const Job& job, profiling::Recorder& recorder, const Callbacks& callbacks);

    Coordinator coordinator;
    RelayRouter router;
  };

  void on_message(Rank from, std::span<const std::byte> bytes) override;
  void on_closed(Rank peer, std::string_view reason) override;
  void tick();
  void check_burst();

  // These need the lock.
  Duration read_clock();
  void progress();
  void coordinate(CoordinatorSide& side);
  void send_up(std::vector<RankMessage> messages);
  void receive(Rank from, std::span<const std::byte> bytes);
  [[nodiscard]] bool finished() const;

  net::ControlLoop& control_loop_;
  const Fabric& fabric_;
  const profiling::Recorder& recorder_;
  Callbacks callbacks_;
  Log log_;
  Duration tick_period_;
  bool uses_votes_;
  std::atomic<VoteAdvice> vote_advice_ = VoteAdvice::wait;

  std::mutex mutex_;
  std::condition_variable on_finished_;
  Stopwatch clock_;
  ControllerClient client_;
  /// Rank 0 has the first of these, and every other rank the second.
  std::unique_ptr<CoordinatorSide> coordinator_side_;
  std::unique_ptr<Uplink> uplink_;
  SendQueue sends_;
  Burst burst_;
  bool has_burst_timer_ = false;
  bool has_relay_timer_ = false;
  bool closed_ = false;
};

}  // namespace roundel
