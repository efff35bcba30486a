#include "ops/cuda/watchdog.h"

#include <algorithm>
#include <iterator>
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
  launching_ = &pending_.back();
  has_launched_ = true;
  changed_.notify_all();
}

void Watchdog::set_started(SharedCommunicator communicator, Event started) {
  const std::scoped_lock lock(mutex_);
  if (launching_ != nullptr) launching_->progress = {std::move(communicator), std::move(started)};
}

void Watchdog::end_launch(Event done) {
  const std::scoped_lock lock(mutex_);
  if (launching_ == nullptr) return;
  launching_->progress.done = std::move(done);
  std::exchange(launching_, nullptr)->progress.launch_ended = true;
}

void Watchdog::track_plan(OperationId id, const Work& work, SharedCommunicator communicator) {
  const std::scoped_lock lock(mutex_);
  if (interrupted_) throw Error(ErrorCode::aborted, "the transfer was interrupted");
  pending_.push_back({.ids = {id},
                      .first = work.descriptor,
                      .progress = {.communicator = std::move(communicator),
                                   .done = work.gpu.done,
                                   .launch_ended = true},
                      .is_plan = true});
  has_launched_ = true;
  changed_.notify_all();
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

std::vector<Event> Watchdog::unfinished(SetId set) {
  std::vector<Event> events;
  const std::scoped_lock lock(mutex_);
  for (const PendingBatch& batch : pending_) {
    if (batch.is_plan || (is_group(set) && batch.first->kind == Kind::send_recv)) continue;
    if (batch.progress.done) events.push_back(batch.progress.done);
  }
  return events;
}

void Watchdog::run() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (is_idle()) {
      changed_.wait_for(lock, kWaitPeriod, [this] { return stopping_ || !is_idle(); });
      last_activity_ = watch_.elapsed();
    }
    if (stopping_) return;
    const bool aborts = needs_abort();
    lock.unlock();
    try {
      aborts ? abort_pending() : poll();
    } catch (...) {
      report(current_error());
    }
  }
}

void Watchdog::poll() {
  const Duration now = watch_.elapsed();
  const bool checks_health = now - last_health_check_ >= kHealthPeriod;
  if (checks_health) {
    last_health_check_ = now;
    check_plans();
  }

  // A stream runs its batches in order, so only the oldest on each needs polling.
  std::vector<Stream> busy;
  std::unique_lock lock(mutex_);
  for (auto batch = pending_.begin(); batch != pending_.end();) {
    const Progress progress = batch->progress;
    Stream stream = progress.communicator ? progress.communicator->workspace().stream : nullptr;
    // A launch that has no communicator yet may be waiting for any earlier batch.
    bool is_done = false;
    if (stream == nullptr ? busy.empty() : std::ranges::count(busy, stream) == 0) {
      lock.unlock();
      is_done = poll(*batch, progress, checks_health);
      if (interrupted_) return;
      if (is_done) callbacks_.done(batch->ids);
      lock.lock();
      if (!is_done) busy.push_back(stream);
    }
    if (!is_done) {
      ++batch;
      continue;
    }
    batch = pending_.erase(batch);
    last_activity_ = now;
    is_stuck_ = false;
    changed_.notify_all();
  }
  lock.unlock();
  if (!busy.empty()) std::this_thread::sleep_for(poll_interval(now - last_activity_));
}

bool Watchdog::poll(PendingBatch& batch, const Progress& progress, bool checks_health) {
  const auto& [communicator, started, done, launch_ended] = progress;
  const Duration now = watch_.elapsed();
  const Duration first_since = batch.first_since.value_or(now);
  batch.first_since = first_since;

  const bool is_done = launch_ended && (!done || gpu_.is_complete(done));
  if (interrupted_ || (!is_done && !checks_health)) return false;
  const bool is_healthy = !communicator || communicator->check_health();
  if (is_done && is_healthy) return true;
  if (!options_.nccl_timeout || batch.is_plan) return false;

  // The timeout starts only once the application's earlier kernels have finished.
  if (started && !gpu_.is_complete(started)) {
    batch.last_waiting = now;
    if (now - first_since >= *options_.nccl_timeout / 2) is_stuck_ = true;
  }
  if (now - std::max(first_since, batch.last_waiting) >= *options_.nccl_timeout) {
    report(batch.failure.emplace(timeout_error(batch)));
  }
  return false;
}

void Watchdog::check_plans() {
  for (const SharedPlanLauncher& launcher : communicators_.plan_launchers()) {
    if (forbids_plans_ && launcher->is_running()) return communicators_.abort_all();
    if (!interrupted_) launcher->check_health();
  }
}

void Watchdog::abort_pending() {
  std::unique_lock lock(mutex_);
  // No batch can begin during an interruption, so the list can be read without the lock from here.
  const bool has_pending = !pending_.empty();
  lock.unlock();
  const bool has_running_plan =
      std::ranges::any_of(communicators_.plan_launchers(), &PlanLauncher::is_running);
  if (has_pending || has_running_plan) std::this_thread::sleep_for(kAbortDelay);
  communicators_.abort_all();
  drain_stream();
  for (const PendingBatch& batch : pending_) callbacks_.failed(batch.ids, batch.failure);
  lock.lock();
  pending_.clear();
  launching_ = nullptr;
  has_launched_ = false;
  is_stuck_ = false;
  changed_.notify_all();
}

void Watchdog::drain_stream() try {
  Stopwatch watch;
  Duration busy_since{};
  for (const PendingBatch& batch : pending_) {
    while (true) {
      const auto [communicator, started, done, launch_ended] = progress_of(batch);
      // An interrupted launch has no event, but may have left kernels on the stream.
      const auto is_idle = [&](const SharedCommunicator& used) {
        return !used || gpu_.is_idle(used->workspace().stream);
      };
      if (launch_ended && (done ? gpu_.is_complete(done) : is_idle(communicator))) break;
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
  std::vector<Rank> stuck;
  std::ranges::set_intersection(callbacks_.stuck_ranks(), batch.ranks, std::back_inserter(stuck));
  const std::string cause =
      stuck.empty() ? "NCCL_DEBUG=INFO may show why"
                    : concat("the GPU of ", topology_.name(stuck), " is stuck in earlier kernels");
  return {ErrorCode::timeout,
          concat("NCCL has not finished ", batch.first->label(), " among ",
                 topology_.name(batch.ranks), " within ", timeout, " (ROUNDEL_NCCL_TIMEOUT); ",
                 cause, ". The job is aborted until all ranks call reset()"),
          stuck.empty() ? batch.ranks : stuck};
}

Watchdog::Progress Watchdog::progress_of(const PendingBatch& batch) {
  const std::scoped_lock lock(mutex_);
  return batch.progress;
}

}  // namespace roundel::cuda
