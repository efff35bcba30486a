#include "bindings/tensorflow/pending_ops.h"

#include <pthread.h>

#include <ctime>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

namespace roundel::tf {
namespace {

using namespace std::chrono_literals;

constexpr auto kMonitorPeriod = 200ms;
/// TensorFlow does not report whether a graph can still make progress. So a deferred error is
/// raised once the process uses less CPU time than this in one period.
constexpr std::clock_t kIdleTicks = CLOCKS_PER_SEC / 100;
/// Limits how long an error is deferred in a process that is never idle.
constexpr auto kMaxErrorDelay = 10s;

/// Whether this rank's other operations may still succeed after such an error.
bool is_per_operation(roundel_status status) {
  return status == ROUNDEL_INVALID_ARGUMENT || status == ROUNDEL_MISMATCH ||
         status == ROUNDEL_DEADLOCK || status == ROUNDEL_TIMEOUT;
}

}  // namespace

struct PendingOps::Op : Call {
  Op(const Node& node, Context* context, Finish finish_kernel)
      : Call(node, context), step_id(api().step_id(context)), finish(std::move(finish_kernel)) {}
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  ~Op() {
    if (handle && !awaited) roundel_release(*handle);
  }

  std::int64_t step_id;
  Finish finish;

  // Guarded by the mutex of `PendingOps`.
  OpList::iterator position;
  std::optional<roundel_handle> handle;
  std::unique_ptr<OpError> error;
  bool awaited = false;
  bool cancelled = false;
};

PendingOps& PendingOps::instance() {
  static PendingOps& pending_ops = *new PendingOps();
  return pending_ops;
}

void PendingOps::start(const Node& node, Context* context, const Finish& finish) {
  std::shared_ptr<Op> op;
  try {
    op = std::make_shared<Op>(node, context, finish);
    const std::scoped_lock lock(mutex_);
    if (!has_monitor_) std::thread([this] { monitor(); }).detach();
    has_monitor_ = true;
    Step& step = steps_[op->step_id];
    op->position = step.pending.insert(step.pending.end(), op);
    step.last_change = Clock::now();
  } catch (...) {
    const OpError error = OpError::current();
    return finish(&error);
  }
  has_steps_.notify_one();
  submit(op);
}

void PendingOps::submit(const std::shared_ptr<Op>& op) {
  roundel_request request = op->request();
  request.on_done = [](void* call, const roundel_error* error) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): only an `Op` sets `on_done`.
    instance().on_done(static_cast<Op&>(*static_cast<Call*>(call)), error);
  };
  roundel_handle handle = 0;
  if (roundel_submit(&request, &handle) != ROUNDEL_OK) return on_done(*op, roundel_last_error());

  const std::scoped_lock lock(mutex_);
  op->handle = handle;
  if (op->timeout() != ROUNDEL_NO_TIMEOUT) start_wait(op, op->timeout());
}

void PendingOps::on_done(Op& op, const roundel_error* error) {
  OpList finished;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = steps_.find(op.step_id);
    Step& step = found->second;
    step.last_change = Clock::now();
    if (error != nullptr) op.error = std::make_unique<OpError>(Failure(*error));
    if (error != nullptr && is_per_operation(error->status)) {
      step.must_cancel |= error->status == ROUNDEL_DEADLOCK || error->status == ROUNDEL_TIMEOUT;
      return step.failed.splice(step.failed.end(), step.pending, op.position);
    }
    finished.splice(finished.end(), step.pending, op.position);
    if (step.pending.empty() && step.failed.empty()) steps_.erase(found);
  }
  op.finish(op.error.get());
}

void PendingOps::monitor() {
  // The name keeps this thread from counting as one that may still call a collective.
  ::pthread_setname_np(::pthread_self(), "roundel-monitor");
  std::unique_lock lock(mutex_);
  while (true) {
    has_steps_.wait(lock, [this] { return !steps_.empty(); });
    lock.unlock();
    const Clock::time_point since = Clock::now();
    const std::clock_t ticks = std::clock();
    std::this_thread::sleep_for(kMonitorPeriod);
    const bool is_process_idle = std::clock() - ticks < kIdleTicks;

    OpList failed;
    lock.lock();
    for (auto each = steps_.begin(); each != steps_.end();) {
      Step& step = each->second;
      if (step.last_change < since) report_blocked(step);
      const bool is_idle = is_process_idle && step.last_change < since;
      if (is_idle || since - step.last_change > kMaxErrorDelay) end_failed(step, failed);
      each = step.pending.empty() && step.failed.empty() ? steps_.erase(each) : std::next(each);
    }
    lock.unlock();
    for (const auto& op : std::exchange(failed, {})) op->finish(op->error.get());
    lock.lock();
  }
}

/// The runtime itself finds out whether a thread of TensorFlow may still submit a missing call.
void PendingOps::report_blocked(Step& step) {
  if (step.pending.empty() || step.pending.front()->awaited) return;
  start_wait(step.pending.front(), ROUNDEL_NO_TIMEOUT);
}

void PendingOps::end_failed(Step& step, OpList& to_report) {
  if (step.pending.empty()) return to_report.splice(to_report.end(), step.failed);
  if (!step.must_cancel) return;
  for (const auto& op : step.pending) {
    if (!op->cancelled) op->cancelled = start_wait(op, 0);
  }
}

bool PendingOps::start_wait(const std::shared_ptr<Op>& op, double timeout) try {
  const std::optional<roundel_handle> handle = op->handle;
  if (!handle) return false;
  // `on_done` receives the result, so the status is not needed.
  std::thread(roundel_wait, *handle, timeout).detach();
  op->awaited = true;
  return true;
} catch (const std::system_error&) {
  return false;  // The stall deadline still ends the operation.
}

}  // namespace roundel::tf
