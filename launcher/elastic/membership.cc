#include "launcher/elastic/membership.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// How long a new worker waits for others that are also starting, so that one epoch adds them all.
constexpr Duration kJoinBatchingTime = 5s;
/// How long a member has to respond after other members have reported it as failed.
constexpr Duration kSuspectTimeout = 2s;
/// With --respawn, how long such a member has to leave the epoch. It cannot if its GPU is stuck.
constexpr Duration kLeaveTimeout = 15s;
/// One error is tolerated. A second one without a commit between evicts the most reported member. A
/// third means that the program itself is at fault.
constexpr int kFailuresToEvict = 2;
constexpr int kMaxFailuresWithoutCommit = 3;
/// A program that commits before its first step commits once in every epoch, even without progress.
constexpr int kMaxFailuresWithOneCommit = 10;

std::string counted(std::size_t count, std::string_view thing) {
  return concat(count, " ", thing, count == 1 ? "" : "s");
}

std::string listed(std::string_view label, const std::vector<std::string>& names) {
  return names.empty() ? "" : concat("; ", label, ": ", join(names, ", "));
}

}  // namespace

void Membership::add(WorkerId id, std::string host, Rank slot) {
  workers_.emplace(id, Worker{.host = std::move(host), .slot = slot});
}

void Membership::handle_report(WorkerId id, const Report& report, Duration now) {
  if (!has(id)) return notify({id}, {.kind = Notice::Kind::leave});
  Worker& worker = workers_.at(id);
  if (!worker.rank && report.kind != Report::Kind::waiting) return;
  current_.commits = std::max(current_.commits, report.commits);
  switch (report.kind) {
    case Report::Kind::waiting:
      worker.stage = Stage::waiting;
      worker.since = now;
      if (failure_) notify({id}, {.kind = Notice::Kind::end, .reason = failure_->message});
      return;
    case Report::Kind::running:
      worker.stage = Stage::running;
      worker.holds_state = true;
      is_trained_ = false;
      failures_.record_recovery(report);
      return;
    case Report::Kind::leaving: return handle_leaving(id, report, now);
    case Report::Kind::raised:
      worker.stage = Stage::raised;
      worker.has_raised_bug = report.is_bug;
      return;
    case Report::Kind::finished:
      worker.stage = Stage::finished;
      // The worker may have returned from training in order to save its work.
      if (is_over_) notify({id}, {.kind = Notice::Kind::done});
      return;
  }
}

void Membership::remove_worker(WorkerId id, Outcome outcome, const std::string& what) {
  if (!has(id)) return;
  const Cause cause{concat(name(id), " ", what), id};
  const Worker worker = std::move(workers_.extract(id).mapped());
  if (is_over_) return;
  actions_.emplace_back(WorkerLost{id, outcome == Outcome::success ? "" : cause.message});
  ++losses_;
  const bool counts = worker.rank || epoch_ == 0;
  if (counts && outcome != Outcome::success && !current_.first_loss) current_.first_loss = cause;
  if (!worker.rank) return;
  if (current_.outcomes.empty()) notify(members_in(Stage::placed), {.kind = Notice::Kind::recall});
  current_.outcomes[*worker.rank] = {outcome, cause.message};
  if (outcome != Outcome::success) failures_.add({cause.message, id, *worker.rank});
  if (worker.stage != Stage::raised || outcome != Outcome::error) return;
  current_.first_error = cause;
  if (worker.has_raised_bug) fail(cause);
}

void Membership::record_start_failure(const std::string& description) {
  if (epoch_ == 0 && !current_.first_loss) current_.first_loss = Cause{description};
}

void Membership::advance(Duration now, bool expects_more) {
  if (!is_over_) check_for_end(expects_more);
  if (is_over_) return;
  for (const WorkerId id : select([](const Worker& w) { return !w.is_wanted && !w.rank; })) {
    release(id);
  }
  answer_finished();

  const std::vector<WorkerId> waiting = members_in(Stage::waiting);
  if (epoch_ > 0 && waiting.empty()) return announce_change(now, expects_more);
  Duration since = now;
  for (const WorkerId id : waiting) since = std::min(since, workers_.at(id).since);
  const int losses = losses_;
  evict_unresponsive(now, now - since);
  // The driver has yet to say whether it can replace a worker that has just been evicted.
  if (limits_.respawn && losses_ > losses) return;
  if (waiting.size() < live_members().size()) return;
  check_for_end(expects_more);
  if (!is_over_) try_next_epoch(now, now - since, expects_more);
}

void Membership::fail(Cause cause) {
  if (std::exchange(is_over_, true)) return;
  notify(members_in(Stage::waiting), {.kind = Notice::Kind::end, .reason = cause.message});
  notify(members_in(Stage::finished), {.kind = Notice::Kind::done});
  notify(members_in(Stage::placed), {.kind = Notice::Kind::recall});
  for (const WorkerId id : select([](const Worker& each) { return !each.rank; })) release(id);
  failure_ = std::move(cause);
}

bool Membership::has_waiting() const {
  if (limits_.respawn && live_members().size() >= max_members()) {
    return !members_in(Stage::waiting).empty();
  }
  return !select([](const Worker& each) { return each.stage == Stage::waiting; }).empty();
}

Rank Membership::capacity() const {
  if (!limits_.respawn) return limits_.max_workers;
  const auto [max_failures, spares] = *limits_.respawn;
  return std::max(limits_.max_workers + std::min(spares, max_failures - losses_), 0);
}

std::size_t Membership::max_members() const {
  return static_cast<std::size_t>(std::min(capacity(), limits_.max_workers));
}

template <typename Predicate>
std::vector<WorkerId> Membership::select(Predicate predicate) const {
  std::vector<WorkerId> ids;
  for (const auto& [id, worker] : workers_) {
    if (predicate(worker)) ids.push_back(id);
  }
  return ids;
}

std::vector<WorkerId> Membership::members_in(Stage stage) const {
  return select([=](const Worker& each) { return each.rank && each.stage == stage; });
}

std::vector<WorkerId> Membership::live_members() const {
  return select([](const Worker& each) { return each.rank.has_value(); });
}

std::string Membership::name(WorkerId id) const {
  const Worker& worker = workers_.at(id);
  const std::string rank = worker.rank ? concat("rank ", *worker.rank, " on ") : "";
  return concat("worker ", id, " (", rank, worker.host, ")");
}

/// Describes the members that exited with success. Such exits are not printed when they happen.
std::vector<std::string> Membership::clean_exits() const {
  std::vector<std::string> descriptions;
  for (const auto& [rank, end] : current_.outcomes) {
    if (end.first == Outcome::success) descriptions.push_back(end.second);
  }
  return descriptions;
}

void Membership::notify(const std::vector<WorkerId>& ids, const Notice& notice) {
  for (const WorkerId id : ids) actions_.emplace_back(Notify{id, notice});
}

void Membership::release(WorkerId id) {
  notify({id}, {.kind = Notice::Kind::leave});
  actions_.emplace_back(Release{id, workers_.extract(id).mapped().stage == Stage::waiting});
}

void Membership::handle_leaving(WorkerId id, const Report& report, Duration now) {
  workers_.at(id).stage = Stage::leaving;
  is_trained_ = false;
  if (report.error.empty()) return;
  const std::string error = concat(name(id), " had ", replaced(report.error, "\n", " "));
  if (!current_.first_error) current_.first_error = Cause{error, id};
  for (const Rank rank : report.suspects) {
    if (rank < 0 || rank >= std::ssize(members_)) continue;
    const WorkerId suspect = members_[static_cast<std::size_t>(rank)];
    ++current_.suspects.try_emplace(suspect, now, error).first->second.reporters;
  }
}

/// After training has returned, the job can lose a killed worker unless it is rank 0, which saves
/// the model. An exit with an error is always fatal.
std::optional<Cause> Membership::fatal_loss_after_training() const {
  for (const auto& [rank, end] : current_.outcomes) {
    const auto& [outcome, description] = end;
    if (outcome == Outcome::error || (outcome == Outcome::killed && rank == 0)) {
      return Cause{description, members_[static_cast<std::size_t>(rank)]};
    }
  }
  return std::nullopt;
}

void Membership::answer_finished() {
  const std::vector<WorkerId> finished = members_in(Stage::finished);
  if (finished.empty()) return;
  const bool must_repeat = fatal_loss_after_training() || !members_in(Stage::waiting).empty() ||
                           !members_in(Stage::leaving).empty();
  if (!must_repeat && finished.size() < live_members().size()) return;
  notify(finished, {.kind = must_repeat ? Notice::Kind::again : Notice::Kind::done});
  for (const WorkerId id : finished) {
    workers_.at(id).stage = must_repeat ? Stage::leaving : Stage::placed;
  }
  is_trained_ = !must_repeat;
  // Finished workers discard a pending change, so announce it again for the next elastic function.
  current_.is_change_announced = false;
}

void Membership::check_for_end(bool expects_more) {
  const auto holds_state = [](const auto& each) { return each.second.holds_state; };
  if (epoch_ == 0 ? expects_more || !workers_.empty()
                  : std::ranges::any_of(workers_, holds_state)) {
    return;
  }
  std::optional<Cause> cause = is_trained_ ? fatal_loss_after_training() : current_.first_loss;
  if (cause && epoch_ > 0 && !is_trained_) {
    cause->message = "no worker with the state is left. First, " + cause->message;
  }
  if (cause) return fail(*cause);
  is_over_ = true;
  for (const WorkerId id : select([](const Worker& /*each*/) { return true; })) release(id);
}

bool Membership::awaits_more_workers(Duration now, bool expects_more) const {
  const Timeout timeout = epoch_ == 0 ? start_timeout_ : kJoinBatchingTime;
  for (const auto& [id, worker] : workers_) {
    const bool is_new = !worker.rank && worker.stage == Stage::waiting;
    if (is_new && timeout && now - worker.since >= *timeout) return false;
    expects_more |= worker.stage == Stage::starting;
  }
  return expects_more;
}

/// New workers are announced only after they have called `init`, so that no member waits for their
/// imports. All members must be running, because `init` treats any notice as a cancellation.
void Membership::announce_change(Duration now, bool expects_more) {
  const std::vector<WorkerId> running = members_in(Stage::running);
  if (current_.is_change_announced || running.size() < members_.size()) return;
  const bool has_arrivals = has_waiting();
  const bool has_removals = !select([](const Worker& each) { return !each.is_wanted; }).empty();
  if (!has_removals && (!has_arrivals || awaits_more_workers(now, expects_more))) return;
  current_.is_change_announced = true;
  notify(running, {.kind = Notice::Kind::change, .has_arrivals = has_arrivals});
}

/// A member that is not waiting yet may only be computing. It is evicted if other members reported
/// it as failed, or after the elastic timeout.
void Membership::evict_unresponsive(Duration now, Duration waited) {
  for (const WorkerId id : live_members()) {
    const Worker& worker = workers_.at(id);
    if (worker.stage == Stage::waiting) continue;
    if (limits_.timeout && waited >= *limits_.timeout) {
      remove_worker(id, Outcome::killed, concat("kept the others waiting for ", *limits_.timeout));
      continue;
    }
    const auto suspect = current_.suspects.find(id);
    const bool is_silent = worker.stage == Stage::placed || worker.stage == Stage::running;
    const bool may_be_stuck = worker.stage == Stage::leaving && limits_.respawn;
    if (!(is_silent || may_be_stuck) || suspect == current_.suspects.end()) continue;
    const auto holders = select([](const Worker& each) { return each.holds_state; });
    const Duration limit = is_silent ? kSuspectTimeout : kLeaveTimeout;
    if (now - suspect->second.since < limit || holders == std::vector{id}) continue;
    remove_worker(id, Outcome::killed, "does not answer: " + suspect->second.error);
  }
}

void Membership::try_next_epoch(Duration now, Duration waited, bool expects_more) {
  std::vector<WorkerId> next =
      select([](const Worker& each) { return each.is_wanted && each.stage == Stage::waiting; });
  const auto min_workers = static_cast<std::size_t>(limits_.min_workers);
  const auto was_member = [this](WorkerId id) { return is_member(id); };
  const bool needs_new_workers = std::ranges::count_if(next, was_member) < limits_.min_workers;
  // The first epoch waits for the spares too, so that the ranks are in the order of the hosts.
  const bool is_early = needs_new_workers && (epoch_ == 0 || !limits_.respawn) &&
                        awaits_more_workers(now, expects_more);
  if (is_early && epoch_ == 0) return;
  if (limits_.respawn) {
    if (max_members() < min_workers) return fail_for_lack_of_respawns(*limits_.respawn);
    if (next.size() < max_members() && awaits_replacement(waited, expects_more)) return;
    std::ranges::sort(next, {}, [this](WorkerId id) { return std::pair(!is_member(id), id); });
    next.resize(std::min(next.size(), max_members()));
  }
  if (next.size() < min_workers) return handle_shortage(now, next.size());
  if (is_early || handle_repeated_failures()) return;
  if (limits_.max_resets && epoch_ > *limits_.max_resets) {
    const std::optional<Cause>& last =
        current_.first_loss ? current_.first_loss : current_.first_error;
    return fail({concat("the job has used up its --reset-limit of ", *limits_.max_resets,
                        last ? ". Last, " + last->message : "")});
  }

  // If no wanted worker holds the state, an unwanted one stays for one epoch to pass it on.
  const auto holds_state = [&](WorkerId id) { return workers_.at(id).holds_state; };
  if (epoch_ > 0 && std::ranges::none_of(next, holds_state)) {
    next.push_back(select([](const Worker& each) { return each.holds_state; }).front());
  }
  const bool keeps_ranks = limits_.respawn && next.size() == members_.size();
  begin_epoch(keeps_ranks ? in_same_ranks(next) : in_rank_order(std::move(next)));
}

bool Membership::awaits_replacement(Duration waited, bool expects_more) const {
  const auto is_starting = [](const Worker& each) { return each.stage == Stage::starting; };
  const bool has_time = epoch_ > 0 && (!limits_.timeout || waited < *limits_.timeout);
  return has_time && (expects_more || !select(is_starting).empty());
}

void Membership::fail_for_lack_of_respawns(const RespawnOptions& respawn) {
  const std::optional<Cause>& loss = current_.first_loss;
  fail({concat("the job has lost ", counted(static_cast<std::size_t>(losses_), "worker"),
               ", but --respawn is ", respawn.max_failures, loss ? ". Last, " + loss->message : ""),
        loss ? loss->rank : std::nullopt});
}

void Membership::handle_shortage(Duration now, std::size_t count) {
  const std::string shortage =
      concat("the job has ", counted(count, "worker"), ", but --min-np is ", limits_.min_workers);
  if (!current_.shortage_since) {
    current_.shortage_since = now;
    const std::string limit = limits_.timeout ? concat(" up to ", *limits_.timeout) : "";
    actions_.emplace_back(
        Print{concat(shortage, "; waiting", limit, " for more", listed("left", clean_exits()))});
  }
  if (!limits_.timeout || now - *current_.shortage_since < *limits_.timeout) return;
  const std::optional<Cause>& loss = current_.first_loss;
  fail({concat(shortage, ", and no more came within the --elastic-timeout of ", *limits_.timeout,
               loss ? ". Before that, " + loss->message : ""),
        loss ? loss->rank : std::nullopt});
}

/// Returns whether it failed the job or evicted a worker.
bool Membership::handle_repeated_failures() {
  const std::int64_t commits = std::exchange(current_.commits, 0);
  if (commits > 0) failures_without_commit_ = 0;
  if (commits > 1) failures_with_one_commit_ = 0;
  const auto is_not_killed = [](const auto& each) { return each.second.first != Outcome::killed; };
  if (!current_.first_error || !std::ranges::all_of(current_.outcomes, is_not_killed)) return false;
  const Cause error = *current_.first_error;
  current_.first_error.reset();
  const auto give_up = [&](int count, std::string_view progress) {
    fail({concat("the job has failed ", count, " times ", progress, " commit between. Last, ",
                 error.message),
          error.rank});
    return true;
  };
  if (++failures_without_commit_ >= kMaxFailuresWithoutCommit) {
    return give_up(failures_without_commit_, "without a");
  }
  if (++failures_with_one_commit_ >= kMaxFailuresWithOneCommit) {
    return give_up(failures_with_one_commit_, "with at most one");
  }
  if (!current_.outcomes.empty()) return false;

  // Every member still reaches the launcher, but some may not reach each other.
  const auto culprit = std::ranges::max_element(current_.suspects, {}, [&](const auto& each) {
    return std::tuple(each.second.reporters, workers_.at(each.first).rank);
  });
  if (failures_without_commit_ < kFailuresToEvict || culprit == current_.suspects.end()) {
    actions_.emplace_back(Print{"going back to the last commit, since " + error.message});
    const WorkerId reporter = error.rank.value_or(members_.front());
    failures_.add({error.message, reporter, workers_.at(reporter).rank.value_or(0)});
    return false;
  }
  remove_worker(culprit->first, Outcome::killed,
                "keeps failing the others: " + culprit->second.error);
  return true;
}

/// Orders hosts by age and each host's workers by slot, which keeps a local rank with its slot and
/// so with its device. That order is broken only if rank 0 could not otherwise hold the state.
std::vector<WorkerId> Membership::in_rank_order(std::vector<WorkerId> ids) const {
  std::map<std::string, WorkerId> age;
  std::ranges::sort(ids);
  for (const WorkerId id : ids) age.try_emplace(workers_.at(id).host, id);
  std::ranges::sort(ids, {}, [&](WorkerId id) {
    return std::pair(age.at(workers_.at(id).host), workers_.at(id).slot);
  });
  if (epoch_ == 0) return ids;

  const auto host_of = [&](WorkerId id) { return workers_.at(id).host; };
  for (auto first = ids.begin(); first != ids.end();) {
    const auto last =
        std::find_if(first, ids.end(), [&](WorkerId id) { return host_of(id) != host_of(*first); });
    if (workers_.at(*first).holds_state) {
      std::rotate(ids.begin(), first, last);
      return ids;
    }
    first = last;
  }
  const auto holder =
      std::ranges::find_if(ids, [&](auto id) { return workers_.at(id).holds_state; });
  std::rotate(ids.begin(), holder, holder + 1);
  return ids;
}

/// Gives each new worker a rank that no member keeps, preferably one that was on the same host.
std::vector<WorkerId> Membership::in_same_ranks(const std::vector<WorkerId>& ids) const {
  std::vector<WorkerId> order = members_;
  std::vector<WorkerId> arrivals = ids;
  std::erase_if(arrivals, [this](WorkerId id) { return is_member(id); });
  for (const bool needs_same_host : {true, false}) {
    for (std::size_t rank = 0; rank < order.size(); ++rank) {
      if (std::ranges::count(ids, order[rank]) != 0) continue;
      const auto arrival = std::ranges::find_if(arrivals, [&](WorkerId id) {
        return !needs_same_host || workers_.at(id).host == member_hosts_[rank];
      });
      if (arrival == arrivals.end()) continue;
      order[rank] = *arrival;
      arrivals.erase(arrival);
    }
  }
  return order;
}

void Membership::begin_epoch(std::vector<WorkerId> members) {
  std::vector<std::string> arrivals;
  std::set<std::string> hosts;
  for (const WorkerId id : members) {
    if (epoch_ > 0 && !workers_.at(id).rank) arrivals.push_back(name(id));
    hosts.insert(workers_.at(id).host);
  }
  for (const auto& [rank, end] : current_.outcomes) {
    if (end.first != Outcome::success) continue;
    failures_.add({end.second, members_[static_cast<std::size_t>(rank)], rank});
  }
  std::vector<std::string> departures = clean_exits();
  for (const WorkerId id : live_members()) {
    if (std::ranges::count(members, id) != 0) continue;
    departures.push_back(name(id));
    release(id);
  }

  member_hosts_.clear();
  for (Rank rank = 0; const WorkerId id : members) {
    Worker& worker = workers_.at(id);
    member_hosts_.push_back(worker.host);
    worker.rank = rank++;
    worker.stage = Stage::placed;
    // Nothing has been trained yet, so any worker's state is as good as rank 0's.
    worker.holds_state |= epoch_ == 0;
  }
  members_ = std::move(members);
  current_ = {};
  is_trained_ = false;
  actions_.emplace_back(
      Print{concat("elastic epoch ", ++epoch_, ": ", counted(members_.size(), "rank"), " on ",
                   counted(hosts.size(), "host"), ", led by ", name(members_.front()),
                   listed("joined", arrivals), listed("left", departures))});
  actions_.emplace_back(BeginEpoch{});
}

}  // namespace roundel::launcher
