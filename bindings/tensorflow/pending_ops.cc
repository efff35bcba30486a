#include "bindings/tensorflow/pending_ops.h"

#include <ctime>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

namespace roundel::tf {
namespace {

using namespace std::chrono_literals;

constexpr auto kReviewPeriod = 200ms;
/// TensorFlow does not tell whether a graph can still go on, so a process that uses less than this
/// much processor time in a period counts as stopped.
constexpr std::clock_t kIdleTicks = CLOCKS_PER_SEC / 100;
/// For a process whose other threads never rest.
constexpr auto kLongestHold = 10s;

/// Whether the other operations of this rank may still succeed.
bool spares_the_rest(roundel_status status) {
  return status == ROUNDEL_INVALID_ARGUMENT || status == ROUNDEL_MISMATCH ||
         status == ROUNDEL_DEADLOCK || status == ROUNDEL_TIMEOUT;
}

}  // namespace

struct PendingOps::Flight : Call {
  Flight(const Node& node, Context* context, Finish finish_kernel)
      : Call(node, context), step_id(api().step_id(context)), finish(std::move(finish_kernel)) {}
  Flight(const Flight&) = delete;
  Flight& operator=(const Flight&) = delete;
  ~Flight() {
    if (handle && !awaited) roundel_release(*handle);
  }

  std::int64_t step_id;
  Finish finish;

  // Guarded by the mutex of `PendingOps`.
  FlightList::iterator place;
  std::optional<roundel_handle> handle;
  std::unique_ptr<Failure> failure;
  bool awaited = false;
  bool withdrawn = false;
};

PendingOps& PendingOps::instance() {
  static PendingOps& pending_ops = *new PendingOps();
  return pending_ops;
}

void PendingOps::start(const Node& node, Context* context, const Finish& finish) {
  std::shared_ptr<Flight> flight;
  try {
    flight = std::make_shared<Flight>(node, context, finish);
    const std::scoped_lock lock(mutex_);
    if (!watching_) std::thread([this] { watch(); }).detach();
    watching_ = true;
    Step& step = steps_[flight->step_id];
    flight->place = step.pending.insert(step.pending.end(), flight);
    step.last_change = Clock::now();
  } catch (...) {
    const Failure failure = Failure::current();
    return finish(&failure);
  }
  has_steps_.notify_one();
  submit(flight);
}

void PendingOps::submit(const std::shared_ptr<Flight>& flight) {
  roundel_request request = flight->request();
  request.on_done = [](void* call, const roundel_error* error) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): only flights have callbacks.
    instance().land(static_cast<Flight&>(*static_cast<Call*>(call)), error);
  };
  roundel_handle handle = 0;
  if (roundel_submit(&request, &handle) != ROUNDEL_OK) return land(*flight, roundel_last_error());

  const std::scoped_lock lock(mutex_);
  flight->handle = handle;
  if (flight->timeout() != ROUNDEL_NO_TIMEOUT) wait_for(flight, flight->timeout());
}

void PendingOps::land(Flight& flight, const roundel_error* error) {
  FlightList landed;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = steps_.find(flight.step_id);
    Step& step = found->second;
    step.last_change = Clock::now();
    if (error != nullptr) flight.failure = std::make_unique<Failure>(*error);
    if (error != nullptr && spares_the_rest(error->status)) {
      step.hopeless |= error->status == ROUNDEL_DEADLOCK || error->status == ROUNDEL_TIMEOUT;
      return step.failed.splice(step.failed.end(), step.pending, flight.place);
    }
    landed.splice(landed.end(), step.pending, flight.place);
    if (step.pending.empty() && step.failed.empty()) steps_.erase(found);
  }
  flight.finish(flight.failure.get());
}

void PendingOps::watch() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_steps_.wait(lock, [this] { return !steps_.empty(); });
    lock.unlock();
    const Clock::time_point since = Clock::now();
    const std::clock_t ticks = std::clock();
    std::this_thread::sleep_for(kReviewPeriod);
    const bool idle = std::clock() - ticks < kIdleTicks;

    FlightList failed;
    lock.lock();
    for (auto each = steps_.begin(); each != steps_.end();) {
      Step& step = each->second;
      const bool stopped = idle && step.last_change < since;
      if (stopped || since - step.last_change > kLongestHold) review(step, stopped, failed);
      each = step.pending.empty() && step.failed.empty() ? steps_.erase(each) : std::next(each);
    }
    lock.unlock();
    for (const auto& flight : std::exchange(failed, {})) flight->finish(flight->failure.get());
    lock.lock();
  }
}

void PendingOps::review(Step& step, bool stopped, FlightList& to_report) {
  if (step.pending.empty()) return to_report.splice(to_report.end(), step.failed);
  if (step.hopeless) {
    for (const auto& flight : step.pending) {
      if (!flight->withdrawn) flight->withdrawn = wait_for(flight, 0);
    }
  } else if (stopped && !step.pending.front()->awaited) {
    // A rank that computes may yet make the call that others wait for, and is not blocked.
    wait_for(step.pending.front(), ROUNDEL_NO_TIMEOUT);
  }
}

bool PendingOps::wait_for(const std::shared_ptr<Flight>& flight, double timeout) try {
  const std::optional<roundel_handle> handle = flight->handle;
  if (!handle) return false;
  // The outcome goes to the callback.
  std::thread(roundel_wait, *handle, timeout).detach();
  flight->awaited = true;
  return true;
} catch (const std::system_error&) {
  return false;  // Which leaves the operation to the stall deadline.
}

}  // namespace roundel::tf
