#include "ops/cuda/watcher.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"

namespace roundel::cuda {
namespace {

using namespace std::chrono_literals;

constexpr Duration kHealthPeriod = 10ms;

/// NCCL may notice a lost rank a moment before the control transport does, which knows its name.
constexpr Duration kTimeForVerdict = 2s;

/// A kernel that is told to quit may let those of its peers finish, on data that means nothing.
/// By then they should have heard of the abort.
constexpr Duration kTimeForNews = 100ms;

}  // namespace

Watcher::Watcher(const Gpu& gpu, Communicators& communicators, const Topology& topology,
                 const std::atomic<bool>& interrupted, Options options, Callbacks callbacks)
    : gpu_(gpu),
      communicators_(communicators),
      topology_(topology),
      interrupted_(interrupted),
      options_(options),
      callbacks_(std::move(callbacks)),
      thread_(start_thread("roundel-cuda", [this] { serve(); })) {}

Watcher::~Watcher() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Watcher::begin(const LaunchContext& launch_context) {
  const std::span ranks = launch_context.context.ranks();
  const std::scoped_lock lock(mutex_);
  launch_context.throw_if_interrupted();
  flights_.push_back({.ids = launch_context.batch.ids,
                      .first = launch_context.works.front()->descriptor,
                      .ranks = {ranks.begin(), ranks.end()}});
  has_run_ = true;
  changed_.notify_all();
}

void Watcher::start(SharedCommunicator communicator, Event started) {
  const std::scoped_lock lock(mutex_);
  if (flights_.empty()) return;  // It has been given up on.
  flights_.back().progress = {std::move(communicator), std::move(started)};
}

void Watcher::seal(Event done) {
  const std::scoped_lock lock(mutex_);
  if (flights_.empty()) return;
  flights_.back().progress.done = std::move(done);
  flights_.back().progress.sealed = true;
}

void Watcher::report(const Error& error) {
  if (error.code() == ErrorCode::peer) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kTimeForVerdict, [this] { return interrupted_.load(); });
  }
  if (!interrupted_) callbacks_.broke(error);
}

void Watcher::wake() {
  const std::scoped_lock lock(mutex_);
  changed_.notify_all();
}

void Watcher::await_idle(const WaitCallback& on_wait) {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kWaitPeriod, [this] { return is_idle(); })) {
    lock.unlock();
    on_wait();
    lock.lock();
  }
}

void Watcher::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !is_idle(); });
    if (stopping_) return;
    lock.unlock();
    try {
      interrupted_ ? clear_away() : follow_oldest();
    } catch (...) {
      report(current_error());
    }
  }
}

void Watcher::follow_oldest() {
  std::unique_lock lock(mutex_);
  Flight& flight = flights_.front();
  lock.unlock();

  Stopwatch watch;
  Duration last_check{};
  Duration began{};
  while (true) {
    const auto [communicator, started, done, sealed] = progress_of(flight);
    const Duration now = watch.elapsed();
    const bool is_done = sealed && (!done || gpu_.has_reached(done));
    if (interrupted_) return;
    if (is_done || now - last_check >= kHealthPeriod) {
      last_check = now;
      if (communicator) communicators_.check_health(*communicator);
      if (is_done) break;
      // The program's own kernels may take as long as they like.
      if (started && !gpu_.has_reached(started)) began = now;
      if (options_.deadline && now - began >= *options_.deadline) {
        return report(flight.failure.emplace(overdue(flight)));
      }
    }
    std::this_thread::sleep_for(nap_after(now));
  }
  callbacks_.done(flight.ids);
  lock.lock();
  flights_.pop_front();
  changed_.notify_all();
}

void Watcher::clear_away() {
  std::unique_lock lock(mutex_);
  // No more can begin, so from here on the list can be read without the lock.
  const bool has_flights = !flights_.empty();
  lock.unlock();
  if (has_flights) std::this_thread::sleep_for(kTimeForNews);
  communicators_.abort_all();
  await_dry_stream();
  for (const Flight& flight : flights_) callbacks_.failed(flight.ids, flight.failure);
  lock.lock();
  flights_.clear();
  has_run_ = false;
  changed_.notify_all();
}

void Watcher::await_dry_stream() try {
  Stopwatch watch;
  Duration began{};
  for (const Flight& flight : flights_) {
    while (true) {
      const auto [communicator, started, done, sealed] = progress_of(flight);
      // A launch that was cut short has no event, but may have left kernels on the stream.
      if (sealed && (done ? gpu_.has_reached(done) : gpu_.is_idle())) break;
      const Duration now = watch.elapsed();
      if (started && !gpu_.has_reached(started)) began = now;
      if (now - began >= options_.patience) {
        return options_.log.warning(
            concat("the GPU is still busy with ", flight.first->label(), " ", options_.patience,
                   " after it was aborted, and may yet write to its tensors; end this process"));
      }
      std::this_thread::sleep_for(nap_after(now));
    }
  }
} catch (const Error& error) {
  // Such an error is the end of the context, and of all its kernels.
  options_.log.warning(error.what());
}

Error Watcher::overdue(const Flight& flight) const {
  return {ErrorCode::timeout,
          concat("NCCL has not finished ", flight.first->label(), " among ",
                 topology_.name(flight.ranks), " within ", options_.deadline.value_or(Duration()),
                 " (ROUNDEL_NCCL_TIMEOUT); NCCL_DEBUG=INFO may show why. The job is aborted until "
                 "all ranks call reset()"),
          flight.ranks};
}

Watcher::Progress Watcher::progress_of(const Flight& flight) {
  const std::scoped_lock lock(mutex_);
  return flight.progress;
}

}  // namespace roundel::cuda
