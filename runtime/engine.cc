#include "runtime/engine.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "controller/fusion.h"
#include "net/bootstrap/peer_failures.h"
#include "runtime/checks.h"

namespace roundel {
namespace {

/// The `ShutdownAck` may be queued behind a large store value. If it is lost, this rank counts as
/// dead.
constexpr Duration kTimeToFlush = std::chrono::seconds(3);

}  // namespace

Engine::Engine(Job job, OperationId first_id, const InitOptions& options)
    : job_(std::move(job)),
      placement_(job_.topology.place(job_.launch_info.rank)),
      interrupted_(options.interrupted),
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
      executor_(job_, cuda_, handles_, recorder_,
                {.vote = [this](Vote vote,
                                const auto& on_wait) { voter_.vote_on_requests(vote, on_wait); },
                 .drained =
                     [this](Drain drain) {
                       negotiator_.report_gpu_progress();
                       negotiator_.update([=](ControllerClient& client) { client.drained(drain); });
                     },
                 .on_error = [this](const Error& error) { halt_after(error); }}),
      negotiator_(
          job_, control_loop_, recorder_,
          {.act = [this](std::vector<Action> actions) { executor_.post(std::move(actions)); },
           .closed = [this](const Error& error) { store_.close(error); },
           .take_gpu_progress = [this] { return cuda_.take_progress(); },
           .ask_for_state = [this](Rank rank) { inspector_.ask(rank); }}),
      voter_(job_, negotiator_, recorder_, [this](const Error& error) { halt_after(error); }),
      inspector_(job_, control_loop_, blocked_threads_,
                 {.describe_threads = options.describe_threads,
                  .describe_operations = [this] { return describe_operations(); },
                  .describe_job =
                      [this](Inspection& inspection) {
                        inspection.missing_calls = negotiator_.describe_missing_calls();
                        inspection.report = recorder_.report_table();
                      },
                  .on_state =
                      [this](Rank rank, RankState state) {
                        negotiator_.record_state(rank, std::move(state));
                      }}) {
  if (job_.fabric.network) {
    job_.fabric.network->on_lost_link([this](Transport::LostLink link) {
      negotiator_.update(
          [&](ControllerClient& client) { client.link_lost(link.peer, std::move(link.symptom)); });
    });
  }
  control_loop_.on_own_failure([this](const Error& error) { halt_after(error); });
  control_loop_.start();
}

Engine::~Engine() {
  control_loop_.stop();
  inspector_.stop();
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
  start(operation, {});
  return operation->id;
}

std::int32_t Engine::run(Task&& task, Timeout timeout) {
  check_may_wait();
  log_.submitted(*task.work.descriptor);
  const Descriptor& descriptor = *task.work.descriptor;
  const bool verifies_plans = descriptor.kind == Kind::barrier && cuda_.has_plans();
  if (verifies_plans) verify_plans(timeout);
  const bool may_vote = !verifies_plans && may_vote_on_call(descriptor, timeout);
  // The monitor refers to the descriptor, which `start` may replace.
  const SharedDescriptor monitored = task.work.descriptor;
  WaitMonitor monitor = monitor_for(task, timeout);
  if (may_vote && run_by_vote(task, monitor)) return 0;
  const auto operation = std::make_shared<Operation>(std::move(task));
  start(operation, {.will_wait = true, .may_vote = may_vote, .age = monitor.elapsed()});
  await(*operation, std::move(monitor));
  return operation->value;
}

void Engine::wait(OperationId id, Timeout timeout) {
  check_may_wait();
  if (handles_.release_if_succeeded(id)) return;
  const std::shared_ptr<Operation> operation = handles_.find(id);
  await(*operation, monitor_for(*operation, timeout));
}

void Engine::wait_on_stream(OperationId id, void* stream, Timeout timeout) {
  check_may_wait();
  const std::shared_ptr<Operation> operation = handles_.find(id);
  await(*operation, monitor_for(*operation, timeout), stream);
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
  const SharedSet set = find_set(public_id);
  if (is_group(set->id)) throw invalid_argument("process set ", public_id, " is a group");
  run({.set = find_set(0),
       .work = {std::make_shared<const Descriptor>(
           Descriptor{.kind = Kind::remove_set, .members = set->ranks})},
       .removed_set = set},
      std::nullopt);
}

Rank Engine::join(std::int32_t public_id, Timeout timeout) {
  const SharedSet set = find_set(public_id);
  Descriptor descriptor{.kind = Kind::join, .set = set->id};
  check_operation(descriptor, *set, placement_.rank, /*equal_splits=*/false);
  return run_control_operation(std::move(descriptor), set, timeout);
}

void Engine::abort(std::string_view reason) {
  const Error error(ErrorCode::aborted,
                    concat(job_.topology.name(placement_.rank),
                           " aborted the job: ", escape_controls(reason, Newlines::keep),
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
  inspector_.stop();
  executor_.stop();
  recorder_.finish();
  return {.next_id = handles_.next_id(),
          .halted = negotiator_.query(std::mem_fn(&ControllerClient::halted))};
}

OperationId Engine::retire() {
  negotiator_.leave(ShutdownMode::retire);
  while (!negotiator_.await_left()) {
    if (interrupted_ && interrupted_()) halt("was interrupted while it shut down");
  }
  inspector_.stop();
  executor_.stop();
  recorder_.finish();
  return handles_.next_id();
}

WaitMonitor Engine::monitor_for(const Task& task, Timeout timeout) {
  return {job_, negotiator_, *task.work.descriptor, *task.set, timeout, interrupted_};
}

bool Engine::may_vote_on_call(const Descriptor& descriptor, Timeout timeout) {
  // A ballot that has left this host cannot be withdrawn while another rank is stopped, so only an
  // abort could end the call before the peer timeout does. A request can simply be cancelled.
  const bool may_time_out_first =
      timeout && *timeout < job_.settings.peer_timeout.value_or(Duration::max());
  return negotiator_.may_vote_on(descriptor) && !(job_.fabric.network && may_time_out_first);
}

bool Engine::run_by_vote(Task& task, WaitMonitor& monitor) {
  Executor::Reservation reservation(executor_);
  if (!reservation || task.on_done) return false;
  const auto vote = negotiator_.begin_vote_on_call([this] { return handles_.is_empty(); });
  if (!vote) return false;
  const SharedDescriptor& descriptor = task.work.descriptor;
  const WaitCallback on_wait = [&monitor] { monitor.check(); };
  const auto throw_if = [](const Descriptor& about, const std::optional<Error>& error) {
    if (error) throw about.with_label(*error);
  };

  const auto [agreed, is_done] = voter_.vote_on_call(*vote, task.work, on_wait);
  if (agreed == 0) {
    if (monitor.has_aborted()) throw_if(*descriptor, monitor.overriding_error(true));
    return false;
  }
  if (is_done) {
    if (recorder_.is_active()) profiling::TransferSpan(recorder_, std::array{&task.work});
    log_.agreed_with_data(*descriptor);
  } else {
    Batch batch{.by_vote = true};
    add_voted_rows(*descriptor, placement_.rank, placement_.size, batch);
    reservation.run(batch, task, on_wait);
  }
  reservation.finish(task.work);
  throw_if(*descriptor, monitor.overriding_error(task.work.failure.has_value()));
  throw_if(*descriptor, task.work.failure);
  return true;
}

void Engine::start(const std::shared_ptr<Operation>& operation, const StartOptions& options) {
  using Send = Negotiator::Send;
  const SharedDescriptor& descriptor = operation->work.descriptor;
  if (is_captured(operation->work)) return capture(operation);
  const bool is_group_call =
      is_group(descriptor->set) && moves_data(descriptor->kind) && !descriptor->is_plan;
  const SharedDescriptor as_given = is_group_call ? descriptor : nullptr;
  if (is_group_call && start_in_group(operation)) return;
  try {
    if (descriptor->device == Device::cuda) cuda_.prepare(operation->work);
    const bool others_are_open = handles_.open(operation);
    const bool may_vote = options.may_vote && negotiator_.may_vote_on(*descriptor);
    // If the application waits next, its thread votes, and the executor's need not be woken.
    const bool is_held = others_are_open || (may_vote && !operation->on_done);
    Send send = is_held ? Send::with_burst : Send::now;
    if (options.will_wait) send = Send::on_flush;
    negotiator_.submit({operation->id, descriptor, options.age}, send, may_vote);
  } catch (const Error& error) {
    if (operation->id != OperationId{}) handles_.discard(*operation);
    log_.finished(*descriptor, error);
    throw descriptor->with_label(error);
  }
  if (is_group_call) note_negotiated(operation, as_given);
}

void Engine::work_until(const std::atomic<bool>& goal, OperationId id, WaitMonitor& monitor) {
  const WaitCallback on_wait = [&monitor] { monitor.check(); };
  monitor.follow(id);
  std::optional<BlockedThreads::Entry> blocked;
  while (!goal) {
    {
      // Register before the flush, so that the resulting actions do not wake the executor's thread.
      Executor::InlineWorker worker(executor_);
      negotiator_.flush();
      worker.work_until(goal, monitor.slice(), on_wait);
    }
    if (goal) break;
    if (!blocked) blocked.emplace(blocked_threads_);
    monitor.check();
  }
}

void Engine::await(Operation& operation, WaitMonitor monitor, std::optional<void*> stream) {
  work_until(stream ? operation.launched : operation.done, operation.id, monitor);
  const std::optional<Error> overriding_error =
      monitor.overriding_error(operation.done && operation.work.failure);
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
  if (error.code() != ErrorCode::timeout) return halt_after(error);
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

void Engine::halt_after(const Error& error) {
  halt(concat("failed: ", error.what()));
}

RankState Engine::describe_operations() {
  std::vector<std::string> labels;
  for (const SharedDescriptor& each : handles_.unfinished()) labels.push_back(each->label());
  // Any rank may end a wait in the store, after which that thread can call a collective.
  const bool waits_for_store = store_.is_waiting();
  if (waits_for_store) labels.emplace_back("the store");
  return {.last_finished = executor_.last_finished().label(),
          .unfinished = first_few(labels),
          .has_active_thread = waits_for_store};
}

}  // namespace roundel
