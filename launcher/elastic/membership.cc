#include "launcher/elastic/membership.h"

#include <algorithm>
#include <tuple>

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// How long a newcomer waits for others that are starting too, so that one change takes them all.
constexpr Duration kTimeToGather = 5s;
/// How long a member that others blame has to show that it is alive.
constexpr Duration kTimeToAnswer = 2s;
/// A fault may well happen once. If it comes again before any commit, someone has to go, and if
/// that does not help either, it is the program's.
constexpr int kSetbacksToEvict = 2;
constexpr int kSetbacksToFail = 3;
/// A program that commits before its first step has a commit in every epoch, even if it never gets
/// any further.
constexpr int kStumblesToFail = 10;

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

void Membership::hear(WorkerId id, const Report& report, Duration now) {
  if (!has(id)) return tell({id}, {.kind = Notice::Kind::leave});
  Worker& worker = workers_.at(id);
  if (!worker.rank && report.kind != Report::Kind::waiting) return;
  course_.commits = std::max(course_.commits, report.commits);
  switch (report.kind) {
    case Report::Kind::waiting:
      worker.stage = Stage::waiting;
      worker.since = now;
      if (failure_) tell({id}, {.kind = Notice::Kind::end, .reason = failure_->message});
      return;
    case Report::Kind::running:
      worker.stage = Stage::running;
      worker.holds_state = true;
      is_trained_ = false;
      return;
    case Report::Kind::leaving: return hear_leaving(id, report, now);
    case Report::Kind::raised:
      worker.stage = Stage::raised;
      worker.has_raised_bug = report.is_bug;
      return;
    case Report::Kind::finished:
      worker.stage = Stage::finished;
      // It may have returned in order to save its work.
      if (is_over_) tell({id}, {.kind = Notice::Kind::done});
      return;
  }
}

void Membership::lose(WorkerId id, Fate fate, const std::string& what) {
  if (!has(id)) return;
  const Cause cause{concat(name(id), " ", what), id};
  const Worker worker = std::move(workers_.extract(id).mapped());
  if (is_over_) return;
  actions_.emplace_back(Lose{id, fate == Fate::success ? "" : cause.message});
  const bool counts = worker.rank || epoch_ == 0;
  if (counts && fate != Fate::success && !course_.first_loss) course_.first_loss = cause;
  if (!worker.rank) return;
  if (course_.fates.empty()) tell(members_in(Stage::placed), {.kind = Notice::Kind::recall});
  course_.fates[*worker.rank] = {fate, cause.message};
  if (worker.stage != Stage::raised || fate != Fate::error) return;
  course_.first_error = cause;
  if (worker.has_raised_bug) fail(cause);
}

void Membership::note_false_start(const std::string& account) {
  if (epoch_ == 0 && !course_.first_loss) course_.first_loss = Cause{account};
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
  evict_absent(now, now - since);
  if (waiting.size() < live_members().size()) return;
  check_for_end(expects_more);
  if (!is_over_) regroup(now, expects_more);
}

void Membership::fail(Cause cause) {
  if (std::exchange(is_over_, true)) return;
  tell(members_in(Stage::waiting), {.kind = Notice::Kind::end, .reason = cause.message});
  tell(members_in(Stage::finished), {.kind = Notice::Kind::done});
  tell(members_in(Stage::placed), {.kind = Notice::Kind::recall});
  for (const WorkerId id : select([](const Worker& each) { return !each.rank; })) release(id);
  failure_ = std::move(cause);
}

bool Membership::has_waiting() const {
  return !select([](const Worker& each) { return each.stage == Stage::waiting; }).empty();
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

/// The members that have exited with success, which is not reported when it happens.
std::vector<std::string> Membership::quitters() const {
  std::vector<std::string> accounts;
  for (const auto& [rank, end] : course_.fates) {
    if (end.first == Fate::success) accounts.push_back(end.second);
  }
  return accounts;
}

void Membership::tell(const std::vector<WorkerId>& ids, const Notice& notice) {
  for (const WorkerId id : ids) actions_.emplace_back(Tell{id, notice});
}

void Membership::release(WorkerId id) {
  tell({id}, {.kind = Notice::Kind::leave});
  actions_.emplace_back(Release{id, workers_.extract(id).mapped().stage == Stage::waiting});
}

void Membership::hear_leaving(WorkerId id, const Report& report, Duration now) {
  workers_.at(id).stage = Stage::leaving;
  is_trained_ = false;
  if (report.error.empty()) return;
  const std::string error = concat(name(id), " had ", replaced(report.error, "\n", " "));
  if (!course_.first_error) course_.first_error = Cause{error, id};
  for (const Rank rank : report.suspects) {
    if (rank < 0 || rank >= std::ssize(members_)) continue;
    const WorkerId suspect = members_[static_cast<std::size_t>(rank)];
    ++course_.suspicions.try_emplace(suspect, now, error).first->second.accusers;
  }
}

/// Once training has returned, the job can spare a host, but not the one that writes the model.
std::optional<Cause> Membership::loss_that_spoils_the_result() const {
  for (const auto& [rank, end] : course_.fates) {
    const auto& [fate, account] = end;
    if (fate == Fate::error || (fate == Fate::killed && rank == 0)) {
      return Cause{account, members_[static_cast<std::size_t>(rank)]};
    }
  }
  return std::nullopt;
}

void Membership::answer_finished() {
  const std::vector<WorkerId> finished = members_in(Stage::finished);
  if (finished.empty()) return;
  const bool is_spoilt = loss_that_spoils_the_result() || !members_in(Stage::waiting).empty() ||
                         !members_in(Stage::leaving).empty();
  if (!is_spoilt && finished.size() < live_members().size()) return;
  tell(finished, {.kind = is_spoilt ? Notice::Kind::again : Notice::Kind::done});
  for (const WorkerId id : finished) {
    workers_.at(id).stage = is_spoilt ? Stage::leaving : Stage::placed;
  }
  is_trained_ = !is_spoilt;
  // They have dropped that notice, and the program may call its elastic function again.
  course_.is_change_announced = false;
}

void Membership::check_for_end(bool expects_more) {
  const auto holds_state = [](const auto& each) { return each.second.holds_state; };
  if (epoch_ == 0 ? expects_more || !workers_.empty()
                  : std::ranges::any_of(workers_, holds_state)) {
    return;
  }
  std::optional<Cause> cause = is_trained_ ? loss_that_spoils_the_result() : course_.first_loss;
  if (cause && epoch_ > 0 && !is_trained_) {
    cause->message = "no worker with the state is left. First, " + cause->message;
  }
  if (cause) return fail(*cause);
  is_over_ = true;
  for (const WorkerId id : select([](const Worker& /*each*/) { return true; })) release(id);
}

bool Membership::is_gathering(Duration now, bool expects_more) const {
  const Timeout timeout = epoch_ == 0 ? first_gathering_ : kTimeToGather;
  for (const auto& [id, worker] : workers_) {
    const bool is_newcomer = !worker.rank && worker.stage == Stage::waiting;
    if (is_newcomer && timeout && now - worker.since >= *timeout) return false;
    expects_more |= worker.stage == Stage::starting;
  }
  return expects_more;
}

/// Newcomers are only announced once they have called `init`, so that nobody waits for their
/// imports. And only to members that run, since `init` takes any notice for a recall.
void Membership::announce_change(Duration now, bool expects_more) {
  const std::vector<WorkerId> running = members_in(Stage::running);
  if (course_.is_change_announced || running.size() < members_.size()) return;
  const bool has_arrivals = has_waiting();
  const bool has_removals = !select([](const Worker& each) { return !each.is_wanted; }).empty();
  if (!has_removals && (!has_arrivals || is_gathering(now, expects_more))) return;
  course_.is_change_announced = true;
  tell(running, {.kind = Notice::Kind::change, .has_arrivals = has_arrivals});
}

/// A member that does not come may only be computing, unless others have lost it.
void Membership::evict_absent(Duration now, Duration waited) {
  for (const WorkerId id : live_members()) {
    const Worker& worker = workers_.at(id);
    if (worker.stage == Stage::waiting) continue;
    if (limits_.timeout && waited >= *limits_.timeout) {
      lose(id, Fate::killed, concat("kept the others waiting for ", *limits_.timeout));
      continue;
    }
    const auto suspicion = course_.suspicions.find(id);
    const bool is_silent = worker.stage == Stage::placed || worker.stage == Stage::running;
    if (!is_silent || suspicion == course_.suspicions.end()) continue;
    const auto holders = select([](const Worker& each) { return each.holds_state; });
    if (now - suspicion->second.since < kTimeToAnswer || holders == std::vector{id}) continue;
    lose(id, Fate::killed, "does not answer: " + suspicion->second.error);
  }
}

void Membership::regroup(Duration now, bool expects_more) {
  std::vector<WorkerId> next =
      select([](const Worker& each) { return each.is_wanted && each.stage == Stage::waiting; });
  const auto fewest = static_cast<std::size_t>(limits_.fewest);
  const auto is_member = [&](WorkerId id) { return workers_.at(id).rank.has_value(); };
  const bool needs_newcomers = std::ranges::count_if(next, is_member) < limits_.fewest;
  const bool is_early = needs_newcomers && is_gathering(now, expects_more);
  if (is_early && epoch_ == 0) return;
  if (next.size() < fewest) return endure_shortage(now, next.size());
  if (is_early || check_for_loop()) return;
  if (limits_.most_resets && epoch_ > *limits_.most_resets) {
    const std::optional<Cause>& last =
        course_.first_loss ? course_.first_loss : course_.first_error;
    return fail({concat("the job has used up its --reset-limit of ", *limits_.most_resets,
                        last ? ". Last, " + last->message : "")});
  }

  // One that is to go stays for an epoch if it has to hand the state over.
  const auto holds_state = [&](WorkerId id) { return workers_.at(id).holds_state; };
  if (epoch_ > 0 && std::ranges::none_of(next, holds_state)) {
    next.push_back(select([](const Worker& each) { return each.holds_state; }).front());
  }
  begin(ranked(std::move(next)));
}

void Membership::endure_shortage(Duration now, std::size_t count) {
  const std::string shortage =
      concat("the job has ", counted(count, "worker"), ", but --min-np is ", limits_.fewest);
  if (!course_.short_since) {
    course_.short_since = now;
    const std::string limit = limits_.timeout ? concat(" up to ", *limits_.timeout) : "";
    actions_.emplace_back(
        Say{concat(shortage, "; waiting", limit, " for more", listed("left", quitters()))});
  }
  if (!limits_.timeout || now - *course_.short_since < *limits_.timeout) return;
  const std::optional<Cause>& loss = course_.first_loss;
  fail({concat(shortage, ", and no more came within the --elastic-timeout of ", *limits_.timeout,
               loss ? ". Before that, " + loss->message : ""),
        loss ? loss->rank : std::nullopt});
}

/// Returns whether it has had to act.
bool Membership::check_for_loop() {
  const std::int64_t commits = std::exchange(course_.commits, 0);
  if (commits > 0) setbacks_ = 0;
  if (commits > 1) stumbles_ = 0;
  const auto is_not_killed = [](const auto& each) { return each.second.first != Fate::killed; };
  if (!course_.first_error || !std::ranges::all_of(course_.fates, is_not_killed)) return false;
  const Cause error = *course_.first_error;
  course_.first_error.reset();
  const auto give_up = [&](int count, std::string_view progress) {
    fail({concat("the job has failed ", count, " times ", progress, " commit between. Last, ",
                 error.message),
          error.rank});
    return true;
  };
  if (++setbacks_ >= kSetbacksToFail) return give_up(setbacks_, "without a");
  if (++stumbles_ >= kStumblesToFail) return give_up(stumbles_, "with at most one");
  if (!course_.fates.empty()) return false;

  // All of them reach the launcher, but some may not reach each other.
  const auto culprit = std::ranges::max_element(course_.suspicions, {}, [&](const auto& each) {
    return std::tuple(each.second.accusers, workers_.at(each.first).rank);
  });
  if (setbacks_ < kSetbacksToEvict || culprit == course_.suspicions.end()) {
    actions_.emplace_back(Say{"going back to the last commit, since " + error.message});
    return false;
  }
  lose(culprit->first, Fate::killed, "keeps failing the others: " + culprit->second.error);
  return true;
}

/// Older hosts come first, and a host's workers in the order of their slots. That keeps a local
/// rank with its slot, and so with its device, wherever rank 0 can have the state all the same.
std::vector<WorkerId> Membership::ranked(std::vector<WorkerId> ids) const {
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

void Membership::begin(std::vector<WorkerId> members) {
  std::vector<std::string> arrivals;
  std::set<std::string> hosts;
  for (const WorkerId id : members) {
    if (epoch_ > 0 && !workers_.at(id).rank) arrivals.push_back(name(id));
    hosts.insert(workers_.at(id).host);
  }
  std::vector<std::string> departures = quitters();
  for (const WorkerId id : live_members()) {
    if (std::ranges::count(members, id) != 0) continue;
    departures.push_back(name(id));
    release(id);
  }

  for (Rank rank = 0; const WorkerId id : members) {
    Worker& worker = workers_.at(id);
    worker.rank = rank++;
    worker.stage = Stage::placed;
    // Nothing has been trained yet, so any worker's state is as good as rank 0's.
    worker.holds_state |= epoch_ == 0;
  }
  members_ = std::move(members);
  course_ = {};
  is_trained_ = false;
  actions_.emplace_back(
      Say{concat("elastic epoch ", ++epoch_, ": ", counted(members_.size(), "rank"), " on ",
                 counted(hosts.size(), "host"), ", led by ", name(members_.front()),
                 listed("joined", arrivals), listed("left", departures))});
  actions_.emplace_back(Begin{});
}

}  // namespace roundel::launcher
