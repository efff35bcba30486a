#include "runtime/executor.h"

#include <array>
#include <utility>

#include "base/overloaded.h"
#include "base/thread.h"
#include "ops/collectives/execute.h"

namespace roundel {

Executor::InlineWorker::InlineWorker(Executor& executor) : executor_(executor) {
  const std::scoped_lock lock(executor_.mutex_);
  ++executor_.inline_workers_;
}

Executor::InlineWorker::~InlineWorker() {
  std::unique_lock lock(executor_.mutex_);
  if (--executor_.inline_workers_ == 0) executor_.notify(lock);
}

void Executor::InlineWorker::work_until(const std::atomic<bool>& done, Duration max,
                                        const WaitCallback& on_wait) {
  const auto is_ready = [&] { return done || executor_.has_work_; };
  const Clock::time_point end = Clock::now() + max;
  do {
    spin_until(executor_.spin_, is_ready);
    if (done) return;
    std::unique_lock lock(executor_.mutex_);
    if (!executor_.wake_inline_workers_.wait_until(lock, end, is_ready) || done) return;
    executor_.work(lock, on_wait);
  } while (!done && Clock::now() < end);
}

Executor::Reservation::Reservation(Executor& executor) : executor_(executor) {
  const std::scoped_lock lock(executor_.mutex_);
  is_held_ =
      executor_.queue_.empty() && executor_.worker_ == std::thread::id() && !executor_.stopping_;
  if (is_held_) executor_.worker_ = std::this_thread::get_id();
}

Executor::Reservation::~Reservation() {
  if (!is_held_) return;
  std::unique_lock lock(executor_.mutex_);
  executor_.worker_ = std::thread::id();
  executor_.notify(lock);
}

void Executor::Reservation::run(const Batch& batch, Task& task, const WaitCallback& on_wait) {
  const std::array works{&task.work};
  executor_.log_.agreed(batch, works, *task.set);
  try {
    const profiling::TransferSpan span(executor_.recorder_, works);
    execute(batch, works, *task.set, executor_.rank_, executor_.fabric_, on_wait);
  } catch (...) {
    executor_.fail_in_transfer(works);
  }
}

void Executor::Reservation::finish(const Work& work) {
  executor_.log_.finished(*work.descriptor, work.failure);
  executor_.last_finished_.set(work.descriptor);
}

Executor::Executor(const Job& job, CudaBackend& cuda, Handles& handles,
                   profiling::Recorder& recorder, Callbacks callbacks)
    : rank_(job.launch_info.rank),
      fabric_(job.fabric),
      cuda_(cuda),
      handles_(handles),
      recorder_(recorder),
      log_(job),
      spin_(job.spin),
      callbacks_(std::move(callbacks)),
      thread_(start_thread("roundel-execute", [this] { serve(); })) {}

void Executor::post(std::vector<Action> actions) {
  if (actions.empty()) return;
  std::unique_lock lock(mutex_);
  for (Action& action : actions) {
    if (const auto* urgent = std::get_if<Interrupt>(&action)) {
      interrupt(urgent->error);
    } else {
      queue_.push_back(std::move(action));
    }
  }
  notify(lock);
}

void Executor::finish(const std::vector<OperationId>& ids) {
  std::vector<Action> actions;
  actions.reserve(ids.size());
  for (const OperationId id : ids) actions.emplace_back(Finish{id});
  post(std::move(actions));
}

void Executor::fail(const std::vector<OperationId>& ids, const std::optional<Error>& own) {
  const Error unexplained(ErrorCode::aborted, "the transfer was interrupted");
  post({Fail{ids, own.value_or(interruption().value_or(unexplained))}});
}

void Executor::stop() {
  cuda_.await_idle([] {});
  std::unique_lock lock(mutex_);
  if (std::exchange(stopping_, true)) return;
  notify(lock);
  thread_.join();
  cuda_.close();
}

void Executor::serve() {
  const WaitCallback no_callback = [] {};
  while (true) {
    std::unique_lock lock(mutex_);
    wake_thread_.wait(lock, [&] {
      return stopping_ ? worker_ == std::thread::id() : has_work_ && inline_workers_ == 0;
    });
    if (!has_work_) return;
    work(lock, no_callback);
  }
}

void Executor::work(std::unique_lock<std::mutex>& lock, const WaitCallback& on_wait) {
  const Action action = std::move(queue_.front());
  queue_.pop_front();
  worker_ = std::this_thread::get_id();
  has_work_ = false;
  lock.unlock();
  perform(action, on_wait);
  lock.lock();
  worker_ = std::thread::id();
  notify(lock);
}

void Executor::notify(std::unique_lock<std::mutex>& lock) {
  has_work_ = !queue_.empty() && worker_ == std::thread::id();
  const bool for_inline_workers = inline_workers_ > 0;
  const bool for_thread = stopping_ || (has_work_ && !for_inline_workers);
  lock.unlock();
  if (for_inline_workers) wake_inline_workers_.notify_all();
  if (for_thread) wake_thread_.notify_one();
}

void Executor::perform(const Action& action, const WaitCallback& on_wait) {
  std::visit(Overloaded{[&](const Batch& batch) { run(batch, on_wait); },
                        [&](const Finish& finish) {
                          const auto operations = handles_.claim({&finish.id, 1});
                          if (const SharedSet& removed = operations.front()->removed_set)
                            cuda_.close_set(*removed, on_wait);
                          operations.front()->value = finish.value;
                          complete(operations);
                        },
                        [&](const Fail& fail) {
                          const auto operations = handles_.claim(fail.ids);
                          for (Operation* each : operations) each->work.failure = fail.error;
                          complete(operations);
                        },
                        [&](const CloseGroup& close) {
                          cuda_.close_set({.id = close.group, .ranks = close.ranks}, on_wait);
                        },
                        [&](Vote vote) { callbacks_.vote(vote, on_wait); },
                        [&](Drain which) { drain(which, on_wait); },
                        [](const Interrupt&) { /* `post` has handled it. */ }},
             action);
}

void Executor::run(const Batch& batch, const WaitCallback& on_wait) {
  const std::vector<Operation*> operations = handles_.claim(batch.ids);
  std::vector<Work*> works;
  works.reserve(operations.size());
  for (Operation* operation : operations) {
    operation->batch = batch.number;
    if (operation->work.source != nullptr) *operation->work.source = batch.root;
    works.push_back(&operation->work);
  }
  const Descriptor& first = *works.front()->descriptor;
  SharedSet members = operations.front()->set;
  if (first.is_from_any_rank())
    members = subset_of(*members, {std::min(rank_, batch.root), std::max(rank_, batch.root)});
  const ProcessSet& set = *members;
  log_.agreed(batch, works, set);
  try {
    const profiling::TransferSpan span(recorder_, works);
    if (first.device == Device::cuda) {
      if (cuda_.launch(batch, works, set, on_wait)) handles_.launch(operations);
      return;
    }
    if (first.kind == Kind::barrier) cuda_.flush(on_wait);
    if (!first.is_plan) execute(batch, works, set, rank_, fabric_, on_wait);
  } catch (...) {
    fail_in_transfer(works);
  }
  complete(operations);
}

void Executor::complete(std::span<Operation* const> operations) {
  for (const Operation* each : operations)
    log_.finished(*each->work.descriptor, each->work.failure);
  if (!operations.empty()) last_finished_.set(operations.back()->work.descriptor);
  handles_.complete(operations);
}

void Executor::fail_in_transfer(std::span<Work* const> works) {
  // This halts the job, which sets an interruption error that names this rank.
  if (!interruption()) callbacks_.on_error(current_error());
  for (Work* work : works) work->failure = interruption().value_or(current_error());
}

void Executor::drain(Drain drain, const WaitCallback& on_wait) {
  cuda_.await_idle(on_wait);
  if (drain == Drain::after_abort) {
    const std::scoped_lock lock(mutex_);
    interruption_.reset();
    fabric_.rewind();
    cuda_.rewind();
  } else {
    cuda_.forbid_plans();
  }
  callbacks_.drained(drain);
}

std::optional<Error> Executor::interruption() {
  const std::scoped_lock lock(mutex_);
  return interruption_;
}

void Executor::interrupt(const Error& error) {
  interruption_ = error;
  fabric_.interrupt();
  cuda_.interrupt();
  for (Action& action : queue_) {
    if (auto* batch = std::get_if<Batch>(&action)) action = Fail{std::move(batch->ids), error};
  }
}

}  // namespace roundel
