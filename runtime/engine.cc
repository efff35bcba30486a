#include "runtime/engine.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "controller/fusion.h"
#include "net/bootstrap/peer_failures.h"
#include "runtime/checks.h"
#include "runtime/negotiation/wait_monitor.h"

namespace roundel {
namespace {

/// The `ShutdownAck` may be queued behind a large store value. If it is lost, this rank counts as
/// dead.
constexpr Duration kTimeToFlush = std::chrono::seconds(3);

WaitMonitor::Target target_of(const Operation& operation) {
  return {operation.id, *operation.work.descriptor, *operation.set};
}

}  // namespace

Engine::Engine(Job job, OperationId first_id, InterruptCheck interrupted)
    : job_(std::move(job)),
      placement_(job_.topology.place(job_.launch_info.rank)),
      interrupted_(std::move(interrupted)),
      log_(job_),
      recorder_(job_),
      cuda_(placement_.rank, job_.topology, job_.settings, job_.fabric, job_.spin,
            {.done = [this](const auto& ids) { executor_.finish(ids); },
             .failed = [this](const auto& ids, const auto& own) { executor_.fail(ids, own); },
             .on_error = [this](const Error& error) { handle_gpu_failure(error); },
             .stuck_ranks =
                 [this] { return negotiator_.query(std::mem_fn(&ControllerClient::stuck)); }}),
      handles_(first_id),
      control_loop_(std::move(job_.links)),
      store_(job_, control_loop_, interrupted_),
      executor_(
          job_, cuda_, handles_, recorder_,
          {.drained =
               [this](Drain drain) {
                 negotiator_.report_gpu_progress();
                 negotiator_.update([=](ControllerClient& client) { client.drained(drain); });
               },
           .on_error = [this](const Error& error) { halt(concat("failed: ", error.what())); }}),
      shm_(job_, recorder_),
      negotiator_(
          job_, control_loop_, shm_, recorder_,
          {.act = [this](std::vector<Action> actions) { executor_.post(std::move(actions)); },
           .closed = [this](const Error& error) { store_.close(error); },
           .take_gpu_progress = [this] { return cuda_.take_progress(); }}) {
  control_loop_.start();
}

Engine::~Engine() {
  control_loop_.stop();
  executor_.stop();
}

SharedSet Engine::find_set(std::int32_t public_id) {
  if (public_id == 0) return job_.sets.at(0);
  return negotiator_.query(
      [=](const ControllerClient& client) { return client.sets().at(public_id); });
}

OperationId Engine::submit(Task&& task, bool released) {
  log_.submitted(*task.work.descriptor);
  const auto operation = std::make_shared<Operation>(std::move(task));
  operation->released = released;
  start(operation, /*will_wait=*/false);
  return operation->id;
}

std::int32_t Engine::run(Task&& task, Timeout timeout) {
  check_may_wait();
  log_.submitted(*task.work.descriptor);
  Duration age{};
  const bool verifies_plans = task.work.descriptor->kind == Kind::barrier && cuda_.has_plans();
  if (verifies_plans) {
    verify_plans(timeout);
  } else if (run_by_vote(task, timeout, age)) {
    return 0;
  }
  const auto operation = std::make_shared<Operation>(std::move(task));
  start(operation, /*will_wait=*/true, age);
  await(*operation, timeout, std::nullopt, /*may_vote=*/!verifies_plans && age == Duration());
  return operation->value;
}

void Engine::wait(OperationId id, Timeout timeout) {
  check_may_wait();
  if (!handles_.release_if_succeeded(id)) await(*handles_.find(id), timeout);
}

void Engine::wait_on_stream(OperationId id, void* stream, Timeout timeout) {
  check_may_wait();
  await(*handles_.find(id), timeout, stream);
}

bool Engine::poll(OperationId id) {
  const bool done = handles_.find(id)->done;
  if (!done) negotiator_.flush();
  handles_.free_names();
  return done;
}

void Engine::release(OperationId id) {
  handles_.release(*handles_.find(id));
}

std::int32_t Engine::add_set(std::vector<Rank> ranks) {
  return run_control_operation(
      {.kind = Kind::add_set, .members = job_.sets.normalize(std::move(ranks))}, find_set(0),
      std::nullopt);
}

void Engine::remove_set(std::int32_t public_id) {
  run_control_operation({.kind = Kind::remove_set, .members = find_set(public_id)->ranks},
                        find_set(0), std::nullopt);
}

Rank Engine::join(std::int32_t public_id, Timeout timeout) {
  const SharedSet set = find_set(public_id);
  Descriptor descriptor{.kind = Kind::join, .set = set->id};
  check_operation(descriptor, *set, placement_.rank, /*equal_splits=*/false);
  return run_control_operation(std::move(descriptor), set, timeout);
}

void Engine::abort(std::string_view reason) {
  const Error error(ErrorCode::aborted,
                    concat(job_.topology.name(placement_.rank), " aborted the job: ", reason,
                           ". Collectives work again once all ranks have called reset()"),
                    {placement_.rank});
  negotiator_.update([&](ControllerClient& client) { client.abort(error); });
}

bool Engine::reset(Timeout timeout) {
  while (true) {
    try {
      return run_control_operation({.kind = Kind::reset}, find_set(0), timeout) != 0;
    } catch (const Error& error) {
      // The abort to undo reached this rank only during the call, so try again.
      if (error.code() != ErrorCode::aborted) throw;
    }
  }
}

void Engine::report_to_launcher(const Error& error) {
  if (error.code() != ErrorCode::peer || error.ranks().empty()) return;
  if (!has_reported_failure_.exchange(true)) {
    net::report_peer_failure(job_.launch_info, error.ranks().front(), error.what());
  }
}

void Engine::check_may_wait() const {
  if (executor_.is_working_here()) {
    throw invalid_argument(
        "a callback or signal handler that runs in the middle of an operation "
        "cannot wait for another");
  }
}

Engine::ShutdownResult Engine::shutdown(ShutdownMode mode) {
  negotiator_.leave(mode);
  while (!negotiator_.await_finished()) {
    if (interrupted_ && interrupted_()) {
      halt("was interrupted while it shut down");
      break;
    }
  }
  control_loop_.flush(kTimeToFlush);
  control_loop_.stop();
  executor_.stop();
  recorder_.finish();
  return {.next_id = handles_.next_id(),
          .halted = negotiator_.query(std::mem_fn(&ControllerClient::halted))};
}

bool Engine::run_by_vote(Task& task, Timeout timeout, Duration& waited) {
  if (!shm_.exists() || !may_be_voted_on(*task.work.descriptor) || task.on_done) return false;
  // Rule 1 of `VoteState` requires this order.
  Executor::Reservation reservation(executor_);
  const std::optional<VoteState> seen = reservation ? shm_.read_state() : std::nullopt;
  if (!seen || !handles_.is_empty() ||
      !negotiator_.query(std::mem_fn(&ControllerClient::accepts_requests))) {
    return false;
  }
  const Clock::time_point arrival = Clock::now();
  const ShmNegotiator::Outcome outcome = shm_.vote(*seen, arrival, task.work, timeout);
  if (outcome == ShmNegotiator::Outcome::undecided) {
    waited = Clock::now() - arrival;
    return false;
  }
  if (outcome == ShmNegotiator::Outcome::done) {
    log_.agreed_with_data(*task.work.descriptor);
    log_.finished(*task.work.descriptor, std::nullopt);
    return true;
  }

  Operation operation(std::move(task));
  const Work& work = operation.work;
  WaitMonitor monitor(job_, negotiator_, target_of(operation), timeout, interrupted_);
  Batch batch{.by_vote = true};
  add_voted_rows(*work.descriptor, placement_.rank, placement_.size, batch);
  reservation.run(batch, operation, [&monitor] { monitor.check(); });
  if (const auto error = monitor.overriding_error(work.failure.has_value()))
    throw work.descriptor->with_label(*error);
  if (work.failure) throw work.descriptor->with_label(*work.failure);
  return true;
}

void Engine::vote_on_burst(Timeout timeout) try {
  const Executor::Reservation reservation(executor_);
  const std::optional<VoteState> seen = reservation ? shm_.read_state() : std::nullopt;
  const std::vector<Request> requests = seen ? negotiator_.propose() : std::vector<Request>();
  if (!seen || requests.empty()) return;
  const Clock::time_point arrival = Clock::now();
  std::vector<Batch> batches = shm_.vote(*seen, arrival, requests, timeout);
  negotiator_.update([&](ControllerClient& client) {
    client.finish_vote(std::move(batches), Clock::now() - arrival);
  });
} catch (...) {
  // The other ranks may already be running this rank's proposal, so only a halt is safe.
  halt(concat("failed: ", current_error().what()));
}

void Engine::start(const std::shared_ptr<Operation>& operation, bool will_wait, Duration age) {
  using Send = Negotiator::Send;
  const SharedDescriptor& descriptor = operation->work.descriptor;
  if (is_captured(operation->work)) return capture(operation);
  try {
    if (descriptor->device == Device::cuda) cuda_.prepare(operation->work);
    const bool others_are_open = handles_.open(operation);
    // Hold the request back: if the application waits for it next, a vote beats the coordinator.
    const bool may_vote = shm_.exists() && may_be_voted_on(*descriptor) && !operation->on_done;
    Send send = others_are_open || may_vote ? Send::with_burst : Send::now;
    if (will_wait) send = Send::on_flush;
    negotiator_.submit({operation->id, descriptor, age}, send);
  } catch (const Error& error) {
    if (operation->id != OperationId{}) handles_.discard(*operation);
    log_.finished(*descriptor, error);
    throw descriptor->with_label(error);
  }
}

void Engine::await(Operation& operation, Timeout timeout, std::optional<void*> stream,
                   bool may_vote) {
  const std::atomic<bool>& goal = stream ? operation.launched : operation.done;
  std::optional<Error> overriding_error;
  if (!goal) {
    WaitMonitor monitor(job_, negotiator_, target_of(operation), timeout, interrupted_);
    const WaitCallback on_wait = [&monitor] { monitor.check(); };
    while (!goal) {
      {
        // Register before the flush, so that a quick commit does not wake the executor's thread.
        Executor::InlineWorker worker(executor_);
        if (std::exchange(may_vote, false) && shm_.exists()) vote_on_burst(timeout);
        negotiator_.flush();
        worker.work_until(goal, monitor.slice(), on_wait);
      }
      if (!goal) monitor.check();
    }
    overriding_error = monitor.overriding_error(operation.done && operation.work.failure);
  }
  const bool done = operation.done;
  if (stream && (!done || operation.work.gpu.is_captured)) {
    cuda_.make_stream_wait(operation.work, *stream);
  }
  handles_.release(operation);
  handles_.free_names();
  if (overriding_error) throw operation.work.descriptor->with_label(*overriding_error);
  if (done && operation.work.failure) throw Error(*operation.work.failure);
}

std::int32_t Engine::run_control_operation(Descriptor descriptor, SharedSet set, Timeout timeout) {
  return run({std::move(set), {std::make_shared<const Descriptor>(std::move(descriptor))}},
             timeout);
}

void Engine::handle_gpu_failure(const Error& error) {
  if (error.code() != ErrorCode::timeout) return halt(concat("failed: ", error.what()));
  // No rank is known to be lost, so new communicators may well work.
  negotiator_.update([&](ControllerClient& client) {
    std::vector<Rank> blamed;
    std::ranges::set_intersection(client.stuck(), error.ranks(), std::back_inserter(blamed));
    if (blamed.empty()) blamed = {placement_.rank};
    client.abort({ErrorCode::aborted,
                  concat(job_.topology.name(placement_.rank), " gave up: ", error.what()), blamed});
  });
}

void Engine::halt(std::string_view what_this_rank_did) {
  const Error error(ErrorCode::peer,
                    concat(job_.topology.name(placement_.rank), " ", what_this_rank_did),
                    {placement_.rank});
  negotiator_.update([&](ControllerClient& client) { client.halt(error); });
}

}  // namespace roundel
