#include "launcher/job/worker_group.h"

#include <sys/wait.h>

#include <algorithm>

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// After a failure, how long the other ranks have to get their own errors and exit.
constexpr Duration kPeerErrorGrace = 3s;
/// After SIGKILL, how long to wait for exit statuses from a host that may be unreachable.
constexpr Duration kKillTimeout = 5s;
/// After a rank has exited, how long a child such as `tee` has to write the remaining output.
constexpr Duration kOutputDrainTime = 1s;

}  // namespace

WorkerId WorkerGroup::add(std::size_t agent, const std::string& host) {
  const auto id = static_cast<WorkerId>(workers_.size());
  context_.files.open_logs(id);
  workers_.push_back(
      {.agent = agent,
       .output = {output_, concat("[", id, "]<stdout>:"), context_.options.prefix_timestamp},
       .errors = tagger(concat("[", id, "]<stderr>:")),
       .end = {.host = host},
       .last_running = now_});
  if (throttled_) context_.agents.send(agent, Throttle{true});
  return id;
}

void WorkerGroup::print(std::string_view line) {
  errors_.write_line("roundelrun: ", line, /*transient=*/false);
}

LineTagger WorkerGroup::tagger(std::string tag) {
  return {errors_, std::move(tag), context_.options.prefix_timestamp};
}

std::vector<AgentEvent> WorkerGroup::wait_for_events(Duration limit) {
  // The owner may have printed a line since `advance`.
  queue_.flush();
  wait(limit);
  std::vector<AgentEvent> rest;
  for (AgentEvent& received : context_.agents.take()) {
    if (const auto* output = std::get_if<Output>(&received.event)) {
      relay(*output);
    } else if (const auto* closed = std::get_if<OutputClosed>(&received.event)) {
      worker(closed->rank).may_write = false;
    } else if (const auto* answer = std::get_if<InspectionAnswer>(&received.event)) {
      if (inspection_) inspection_->record(*answer);
    } else {
      // Ranks that start this late may have missed the signal to stop.
      if (is_stopping() && std::holds_alternative<Started>(received.event)) {
        context_.agents.send(received.agent, Signal{SIGKILL});
      }
      rest.push_back(std::move(received));
    }
  }
  return rest;
}

void WorkerGroup::advance() {
  while (const auto signal = context_.signals.take()) handle_signal(*signal);
  for (const std::string& failure : context_.files.take_failures()) print(failure);
  queue_.flush();
  if (queue_.is_broken()) stop({"nobody reads the job's output"}, 128 + SIGPIPE);
  if (throttled_ != queue_.is_full()) context_.agents.send_all(Throttle{throttled_ = !throttled_});
  check_deadlines();
  advance_inspection();
  check_workers();
}

bool WorkerGroup::record_status(StatusChange change) {
  const int status = change.wait_status;
  Worker& changed = worker(change.rank);
  changed.stopped = WIFSTOPPED(status);
  if (!WIFEXITED(status) && !WIFSIGNALED(status)) return false;
  changed.running = false;
  // A wrapper script dies of the signal at once, while the program inside may still be saving.
  changed.drain_until = phase_ == Phase::stopping ? phase_ends_ : now_ + kOutputDrainTime;
  finish_lines(change.rank);
  changed.end.wait_status = status;
  changed.end.time = Clock::now() - began_;
  return true;
}

std::vector<WorkerId> WorkerGroup::mark_lost(std::size_t agent) {
  std::vector<WorkerId> lost = ids();
  std::erase_if(lost,
                [&](WorkerId id) { return worker(id).agent != agent || !worker(id).running; });
  for (const WorkerId id : lost) worker(id).running = false;
  return lost;
}

std::string WorkerGroup::describe_end(WorkerId id, std::string_view circumstance) const {
  const int status = worker(id).end.wait_status.value_or(0);
  const std::string& last_line = worker(id).errors.last_line();
  const bool has_last_line = status != 0 && WIFEXITED(status) && !last_line.empty();
  return concat(describe_exit(status), circumstance,
                has_last_line ? "; its last line on stderr was: " + last_line : "");
}

bool WorkerGroup::is_awaited(WorkerId id) const {
  const Worker& each = worker(id);
  const bool is_throttled = throttled_ && !is_cancelled_ && each.drain_until > Duration();
  const bool is_draining = each.may_write && (now_ < each.drain_until || is_throttled);
  return each.running || (is_draining && phase_ != Phase::killing);
}

bool WorkerGroup::is_idle() const {
  return std::ranges::none_of(ids(), [this](WorkerId id) { return is_awaited(id); });
}

std::vector<WorkerId> WorkerGroup::frozen() const {
  const Timeout limit = frozen_after();
  std::vector<WorkerId> found = ids();
  std::erase_if(found,
                [&](WorkerId id) { return !limit || now_ - worker(id).last_running < *limit; });
  return found;
}

Timeout WorkerGroup::frozen_after() const {
  return net::extended(context_.settings.peer_timeout, kPeerErrorGrace);
}

void WorkerGroup::evict(WorkerId id, Duration grace) {
  worker(id).is_evicted = true;
  worker(id).kill_at = now_ + grace;
  if (grace == Duration()) check_workers();
}

void WorkerGroup::fail() {
  if (phase_ == Phase::running) enter(Phase::failing, kPeerErrorGrace);
}

void WorkerGroup::stop(Cause cause, int exit_status, int signal) {
  if (is_stopping()) return;
  if (phase_ == Phase::running) {
    cause_ = std::move(cause);
    exit_status_ = exit_status;
  }
  context_.agents.send_all(Signal{signal});
  // A frozen rank could not act on the signal.
  context_.agents.send_all(Signal{SIGCONT});
  enter(Phase::stopping, context_.options.grace_period);
}

int WorkerGroup::finish(Summary summary) {
  for (const WorkerId id : ids()) {
    finish_lines(id);
    summary.ranks.push_back(worker(id).end);
  }
  if (cause_) summary.cause = cause_;
  summary.exit_status = summary.cause ? exit_status_ : 0;
  summary.time = Clock::now() - began_;
  context_.files.summarize(summary);
  for (const std::string& failure : context_.files.take_failures()) print(failure);
  if (summary.cause) print(summary.cause->message);
  flush_remaining_output();
  return summary.exit_status;
}

std::vector<WorkerId> WorkerGroup::ids() const {
  return ranks_below(static_cast<WorkerId>(workers_.size()));
}

void WorkerGroup::wait(Duration limit) {
  context_.loop.wait(limit);
  now_ = clock_.elapsed();
}

void WorkerGroup::relay(const Output& output) {
  Worker& writer = worker(output.rank);
  LineTagger& lines = output.stream == Stream::output ? writer.output : writer.errors;
  context_.files.append(output.rank, output.stream,
                        output.stream == Stream::result ? output.bytes : lines.feed(output.bytes));
}

void WorkerGroup::finish_lines(WorkerId id) {
  context_.files.append(id, Stream::output, worker(id).output.finish());
  context_.files.append(id, Stream::errors, worker(id).errors.finish());
}

void WorkerGroup::enter(Phase phase, Duration limit) {
  phase_ = phase;
  phase_ends_ = now_ + limit;
}

void WorkerGroup::kill() {
  context_.agents.send_all(Signal{SIGKILL});
  enter(Phase::killing, kKillTimeout);
}

void WorkerGroup::handle_signal(int signal) {
  if (!is_termination_signal(signal)) {
    // SIGHUP gets here only under nohup, and is then ignored.
    if (signal != SIGHUP) context_.agents.send_all(Signal{signal});
    if (signal == SIGTSTP) (void)std::raise(SIGSTOP);
    return;
  }
  is_cancelled_ = true;
  if (phase_ == Phase::stopping && signal == SIGINT) return kill();
  stop({concat("the job was stopped by ", signal_name(signal))}, 128 + signal, signal);
}

/// Serves `roundelrun --inspect`. A job that has timed out is inspected too, before it is stopped.
void WorkerGroup::advance_inspection() {
  const bool must_stop = has_timed_out_ && !is_stopping();
  if ((inspection_server_.advance() || must_stop) && !inspection_) {
    std::vector<WorkerId> running = ids();
    std::erase_if(running, [this](WorkerId id) { return !worker(id).running; });
    inspection_.emplace(running, now_);
    context_.agents.send_all(Inspect{});
  }
  if (!inspection_ || !inspection_->is_over(now_)) return;

  std::vector<std::string> hosts;
  hosts.reserve(workers_.size());
  for (const Worker& each : workers_) hosts.push_back(each.end.host);
  const std::string text = inspection_->describe(Topology(std::move(hosts)));
  inspection_.reset();
  inspection_server_.answer(text);
  if (!must_stop) return;
  tagger("roundelrun: ").feed(text);
  stop({concat("the job ran for longer than its --timeout of ",
               context_.options.timeout.value_or(Duration()))},
       kExitTimeout);
}

void WorkerGroup::check_deadlines() {
  const Timeout limit = context_.options.timeout;
  if (limit && Clock::now() - began_ >= *limit) is_cancelled_ = has_timed_out_ = true;
  if (phase_ == Phase::running || now_ < phase_ends_) return;
  if (phase_ == Phase::failing) return stop({});
  if (phase_ == Phase::stopping) return kill();
  for (Worker& each : workers_) each.running = false;
}

void WorkerGroup::check_workers() {
  const bool is_paused = std::ranges::all_of(
      workers_, [](const Worker& each) { return each.stopped || each.is_evicted; });
  for (const WorkerId id : ids()) {
    Worker& each = worker(id);
    if (is_paused || !each.stopped || !each.running) each.last_running = now_;
    if (!each.kill_at || now_ < *each.kill_at) continue;
    each.kill_at.reset();
    context_.agents.send(each.agent, KillWorker{id});
  }
}

/// Waits for a slow reader. After a termination signal or --timeout, only for the grace period.
void WorkerGroup::flush_remaining_output() {
  const Duration began = now_;
  for (queue_.flush(); !queue_.is_empty(); queue_.flush()) {
    if (is_cancelled_ && now_ - began >= context_.options.grace_period) return;
    wait();
    while (const auto signal = context_.signals.take()) {
      is_cancelled_ |= is_termination_signal(*signal);
    }
  }
}

}  // namespace roundel::launcher
