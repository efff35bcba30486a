#include "ops/cuda/watchdog.h"

#include <utility>

#include "base/thread.h"

namespace roundel::cuda {
namespace {

using namespace std::chrono_literals;

constexpr Duration kHealthPeriod = 10ms;

/// NCCL may notice a lost rank first, so wait this long for the controller, which can name it.
constexpr Duration kPeerErrorDelay = 2s;

/// Aborting a kernel may let the peers' kernels finish with garbage. Waiting this long first lets
/// the peers learn of the abort, so that they do not report success.
constexpr Duration kAbortDelay = 100ms;

}  // namespace

Watchdog::Watchdog(const Gpu& gpu, Communicators& communicators, const Topology& topology,
                   const std::atomic<bool>& interrupted, Options options, Callbacks callbacks)
    : gpu_(gpu),
      communicators_(communicators),
      topology_(topology),
      interrupted_(interrupted),
      options_(options),
      callbacks_(std::move(callbacks)),
      thread_(start_thread("roundel-cuda", [this] { run(); })) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Watchdog::begin_launch(const LaunchContext& launch) {
  const std::span ranks = launch.collective.ranks();
  const std::scoped_lock lock(mutex_);
  launch.throw_if_interrupted();
  pending_.push_back({.ids = launch.batch.ids,
                      .first = launch.works.front()->descriptor,
                      .ranks = {ranks.begin(), ranks.end()}});
  has_launched_ = true;
  changed_.notify_all();
}

void Watchdog::set_started(SharedCommunicator communicator, Event started) {
  const std::scoped_lock lock(mutex_);
  if (pending_.empty()) return;  // An abort has already timed out on this batch.
  pending_.back().progress = {std::move(communicator), std::move(started)};
}

void Watchdog::end_launch(Event done) {
  const std::scoped_lock lock(mutex_);
  if (pending_.empty()) return;
  pending_.back().progress.done = std::move(done);
  pending_.back().progress.launch_ended = true;
}

void Watchdog::report(const Error& error) {
  if (error.code() == ErrorCode::peer) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kPeerErrorDelay, [this] { return interrupted_.load(); });
  }
  if (!interrupted_) callbacks_.on_error(error);
}

void Watchdog::wake() {
  const std::scoped_lock lock(mutex_);
  changed_.notify_all();
}

void Watchdog::await_idle(const WaitCallback& on_wait) {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kWaitPeriod, [this] { return is_idle(); })) {
    lock.unlock();
    on_wait();
    lock.lock();
  }
}

void Watchdog::run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !is_idle(); });
    if (stopping_) return;
    lock.unlock();
    try {
      interrupted_ ? abort_pending() : poll_oldest();
    } catch (...) {
      report(current_error());
    }
  }
}

void Watchdog::poll_oldest() {
  std::unique_lock lock(mutex_);
  PendingBatch& batch = pending_.front();
  lock.unlock();

  Stopwatch watch;
  Duration last_check{};
  Duration busy_since{};
  while (true) {
    const auto [communicator, started, done, launch_ended] = progress_of(batch);
    const Duration now = watch.elapsed();
    const bool is_done = launch_ended && (!done || gpu_.is_complete(done));
    if (interrupted_) return;
    if (is_done || now - last_check >= kHealthPeriod) {
      last_check = now;
      if (communicator) communicators_.check_health(*communicator);
      if (is_done) break;
      // The timeout starts only once the application's earlier kernels have finished.
      if (started && !gpu_.is_complete(started)) busy_since = now;
      if (options_.nccl_timeout && now - busy_since >= *options_.nccl_timeout) {
        return report(batch.failure.emplace(timeout_error(batch)));
      }
    }
    std::this_thread::sleep_for(poll_interval(now));
  }
  callbacks_.done(batch.ids);
  lock.lock();
  pending_.pop_front();
  changed_.notify_all();
}

void Watchdog::abort_pending() {
  std::unique_lock lock(mutex_);
  // No batch can begin during an interruption, so the list can be read without the lock from here.
  const bool has_pending = !pending_.empty();
  lock.unlock();
  if (has_pending) std::this_thread::sleep_for(kAbortDelay);
  communicators_.abort_all();
  drain_stream();
  for (const PendingBatch& batch : pending_) callbacks_.failed(batch.ids, batch.failure);
  lock.lock();
  pending_.clear();
  has_launched_ = false;
  changed_.notify_all();
}

void Watchdog::drain_stream() try {
  Stopwatch watch;
  Duration busy_since{};
  for (const PendingBatch& batch : pending_) {
    while (true) {
      const auto [communicator, started, done, launch_ended] = progress_of(batch);
      // An interrupted launch has no event, but may have left kernels on the stream.
      if (launch_ended && (done ? gpu_.is_complete(done) : gpu_.is_idle())) break;
      const Duration now = watch.elapsed();
      if (started && !gpu_.is_complete(started)) busy_since = now;
      if (now - busy_since >= options_.cleanup_timeout) {
        return options_.log.warning(concat(
            "the GPU is still busy with ", batch.first->label(), " ", options_.cleanup_timeout,
            " after it was aborted, and may yet write to its tensors; end this process"));
      }
      std::this_thread::sleep_for(poll_interval(now));
    }
  }
} catch (const Error& error) {
  // A CUDA error here has destroyed the context, so none of its kernels is still running.
  options_.log.warning(error.what());
}

Error Watchdog::timeout_error(const PendingBatch& batch) const {
  const Duration timeout = options_.nccl_timeout.value_or(Duration());
  return {ErrorCode::timeout,
          concat("NCCL has not finished ", batch.first->label(), " among ",
                 topology_.name(batch.ranks), " within ", timeout,
                 " (ROUNDEL_NCCL_TIMEOUT); NCCL_DEBUG=INFO may show why. The job is aborted until "
                 "all ranks call reset()"),
          batch.ranks};
}

Watchdog::Progress Watchdog::progress_of(const PendingBatch& batch) {
  const std::scoped_lock lock(mutex_);
  return batch.progress;
}

}  // namespace roundel::cuda
