#include "launcher/job/worker_group.h"

#include <sys/wait.h>

#include <algorithm>

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// After a failure, how long the other ranks have to get their own errors and exit.
constexpr Duration kTimeToNotice = 3s;
/// After SIGKILL, how long to wait for word from a host that may be out of reach.
constexpr Duration kTimeToDie = 5s;
/// After a rank has ended, how long a `tee` of its own, say, has to pass on the rest.
constexpr Duration kTimeToFinishOutput = 1s;

}  // namespace

WorkerId WorkerGroup::enlist(std::size_t agent, const std::string& host) {
  const auto id = static_cast<WorkerId>(workers_.size());
  command_.records.open_logs(id);
  workers_.push_back(
      {.agent = agent,
       .output = {output_, concat("[", id, "]<stdout>:"), command_.options.prefix_timestamp},
       .errors = tagger(concat("[", id, "]<stderr>:")),
       .end = {.host = host},
       .last_awake = now_});
  if (throttled_) command_.agents.send(agent, Throttle{true});
  return id;
}

void WorkerGroup::say(std::string_view line) {
  errors_.write_line("roundelrun: ", line, /*transient=*/false);
}

LineTagger WorkerGroup::tagger(std::string tag) {
  return {errors_, std::move(tag), command_.options.prefix_timestamp};
}

std::vector<AgentPool::News> WorkerGroup::listen(Duration limit) {
  // The owner may have printed a line since `attend`.
  outlet_.flush();
  wait(limit);
  std::vector<AgentPool::News> rest;
  for (AgentPool::News& news : command_.agents.take()) {
    if (const auto* output = std::get_if<Output>(&news.event)) {
      relay(*output);
    } else if (const auto* silence = std::get_if<Silence>(&news.event)) {
      worker(silence->rank).may_write = false;
    } else {
      // It may have missed the order to end.
      if (is_stopping() && std::holds_alternative<Started>(news.event)) {
        command_.agents.send(news.agent, Signal{SIGKILL});
      }
      rest.push_back(std::move(news));
    }
  }
  return rest;
}

void WorkerGroup::attend() {
  while (const auto signal = command_.signals.take()) pass_on(*signal);
  for (const std::string& failure : command_.records.take_failures()) say(failure);
  outlet_.flush();
  if (outlet_.is_broken()) stop({"nobody reads the job's output"}, 128 + SIGPIPE);
  if (throttled_ != outlet_.is_full()) command_.agents.send_all(Throttle{throttled_ = !throttled_});
  check_deadlines();
  check_workers();
}

bool WorkerGroup::note(Change change) {
  const int status = change.wait_status;
  Worker& changed = worker(change.rank);
  changed.stopped = WIFSTOPPED(status);
  if (!WIFEXITED(status) && !WIFSIGNALED(status)) return false;
  changed.running = false;
  // A wrapper script dies of the signal at once, while the program in it is still saving.
  changed.lingers_until = phase_ == Phase::stopping ? phase_ends_ : now_ + kTimeToFinishOutput;
  finish_lines(change.rank);
  changed.end.wait_status = status;
  changed.end.time = Clock::now() - began_;
  return true;
}

std::vector<WorkerId> WorkerGroup::write_off(std::size_t agent) {
  std::vector<WorkerId> lost = ids();
  std::erase_if(lost,
                [&](WorkerId id) { return worker(id).agent != agent || !worker(id).running; });
  for (const WorkerId id : lost) worker(id).running = false;
  return lost;
}

std::string WorkerGroup::fate(WorkerId id, std::string_view circumstance) const {
  const int status = worker(id).end.wait_status.value_or(0);
  const std::string& last_line = worker(id).errors.last_line();
  const bool has_last_words = status != 0 && WIFEXITED(status) && !last_line.empty();
  return concat(describe_exit(status), circumstance,
                has_last_words ? "; its last line on stderr was: " + last_line : "");
}

bool WorkerGroup::is_awaited(WorkerId id) const {
  const Worker& each = worker(id);
  const bool is_held_up = throttled_ && !was_told_to_end_ && each.lingers_until > Duration();
  const bool lingers = each.may_write && (now_ < each.lingers_until || is_held_up);
  return each.running || (lingers && phase_ != Phase::killing);
}

bool WorkerGroup::is_idle() const {
  return std::ranges::none_of(ids(), [this](WorkerId id) { return is_awaited(id); });
}

std::vector<WorkerId> WorkerGroup::frozen() const {
  const Timeout limit = frozen_after();
  std::vector<WorkerId> found = ids();
  std::erase_if(found,
                [&](WorkerId id) { return !limit || now_ - worker(id).last_awake < *limit; });
  return found;
}

Timeout WorkerGroup::frozen_after() const {
  return net::extended(command_.settings.peer_timeout, kTimeToNotice);
}

void WorkerGroup::evict(WorkerId id, Duration grace) {
  worker(id).is_evicted = true;
  worker(id).kill_at = now_ + grace;
  if (grace == Duration()) check_workers();
}

void WorkerGroup::fail() {
  if (phase_ == Phase::running) enter(Phase::failing, kTimeToNotice);
}

void WorkerGroup::stop(Cause cause, int exit_status, int signal) {
  if (is_stopping()) return;
  if (phase_ == Phase::running) {
    cause_ = std::move(cause);
    exit_status_ = exit_status;
  }
  command_.agents.send_all(Signal{signal});
  // A frozen rank could not act on the signal.
  command_.agents.send_all(Signal{SIGCONT});
  enter(Phase::stopping, command_.options.grace_period);
}

int WorkerGroup::finish(Summary summary) {
  for (const WorkerId id : ids()) {
    finish_lines(id);
    summary.ranks.push_back(worker(id).end);
  }
  if (cause_) summary.cause = cause_;
  summary.exit_status = summary.cause ? exit_status_ : 0;
  summary.time = Clock::now() - began_;
  command_.records.summarize(summary);
  for (const std::string& failure : command_.records.take_failures()) say(failure);
  if (summary.cause) say(summary.cause->message);
  deliver_the_rest();
  return summary.exit_status;
}

std::vector<WorkerId> WorkerGroup::ids() const {
  return ranks_below(static_cast<WorkerId>(workers_.size()));
}

void WorkerGroup::wait(Duration limit) {
  command_.loop.wait(limit);
  now_ = clock_.elapsed();
}

void WorkerGroup::relay(const Output& output) {
  Worker& writer = worker(output.rank);
  LineTagger& lines = output.stream == Stream::output ? writer.output : writer.errors;
  command_.records.append(
      output.rank, output.stream,
      output.stream == Stream::result ? output.bytes : lines.feed(output.bytes));
}

void WorkerGroup::finish_lines(WorkerId id) {
  command_.records.append(id, Stream::output, worker(id).output.finish());
  command_.records.append(id, Stream::errors, worker(id).errors.finish());
}

void WorkerGroup::enter(Phase phase, Duration most) {
  phase_ = phase;
  phase_ends_ = now_ + most;
}

void WorkerGroup::kill() {
  command_.agents.send_all(Signal{SIGKILL});
  enter(Phase::killing, kTimeToDie);
}

void WorkerGroup::pass_on(int signal) {
  if (!is_ending(signal)) {
    // Under nohup, a hang-up is to be ignored.
    if (signal != SIGHUP) command_.agents.send_all(Signal{signal});
    if (signal == SIGTSTP) (void)std::raise(SIGSTOP);
    return;
  }
  was_told_to_end_ = true;
  if (phase_ == Phase::stopping && signal == SIGINT) return kill();
  stop({concat("the job was stopped by ", signal_name(signal))}, 128 + signal, signal);
}

void WorkerGroup::check_deadlines() {
  const Timeout whole = command_.options.timeout;
  if (whole && Clock::now() - began_ >= *whole) {
    was_told_to_end_ = true;
    stop({concat("the job ran for longer than its --timeout of ", *whole)}, kExitTimeout);
  }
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
    if (is_paused || !each.stopped || !each.running) each.last_awake = now_;
    if (!each.kill_at || now_ < *each.kill_at) continue;
    each.kill_at.reset();
    command_.agents.send(each.agent, Evict{id});
  }
}

/// A slow reader gets everything, unless the user has asked for the job to end.
void WorkerGroup::deliver_the_rest() {
  const Duration began = now_;
  for (outlet_.flush(); !outlet_.is_empty(); outlet_.flush()) {
    if (was_told_to_end_ && now_ - began >= command_.options.grace_period) return;
    wait();
    while (const auto signal = command_.signals.take()) was_told_to_end_ |= is_ending(*signal);
  }
}

}  // namespace roundel::launcher
