#include "controller/plan_monitor.h"

#include <algorithm>
#include <utility>

#include "base/wire.h"
#include "controller/error_messages.h"
#include "controller/messages.h"

namespace roundel {
namespace {

/// Ranks destroy plans without telling anyone, so only the newest names are kept.
constexpr std::size_t kMaxLabels = 4096;

constexpr const char* kRemedy = ". The job is aborted until all ranks call reset()";

}  // namespace

PlanMonitor::PlanMonitor(SharedSet set, Topology topology, const Settings& settings)
    : set_(std::move(set)),
      topology_(std::move(topology)),
      warning_(settings.stall_warning),
      members_(set_->size()) {}

void PlanMonitor::add(PlanId plan, const Descriptor& descriptor) {
  labels_[plan] = descriptor.label();
  if (labels_.size() > kMaxLabels) labels_.erase(labels_.begin());
}

std::optional<Error> PlanMonitor::record(Rank from, const LaunchLog& log, Duration now) {
  if (!set_->contains(from) || log.entries.size() > log.started) {
    throw wire::malformed("a launch log does not fit its process set");
  }
  Member& member = members_[set_->index_of(from)];
  member.started = log.started;
  member.finished = log.finished;
  if (started_by_any_ == finished_by_all_) last_progress_ = now;
  if (!member.difference) compare(member, log);
  started_by_any_ = std::max(started_by_any_, log.started);

  if (member.difference && (!diverged_ || member.difference->first < diverged_->first)) {
    diverged_ = {member.difference->first, now};
  }
  // Wait for every member's entry, so that the error blames the minority.
  const auto has_reported = [&](const Member& each) { return each.started > diverged_->first; };
  if (!diverged_ || !std::ranges::all_of(members_, has_reported)) return std::nullopt;
  return divergence();
}

void PlanMonitor::mark_gone(Rank rank) {
  if (set_->contains(rank)) members_[set_->index_of(rank)].is_gone = true;
}

std::optional<Error> PlanMonitor::check(Duration now, Timeout deadline) {
  if (diverged_) {
    return now - diverged_->second >= kSilence ? std::optional(divergence()) : std::nullopt;
  }
  const std::uint64_t finished = std::ranges::min(members_, {}, &Member::finished).finished;
  if (std::exchange(finished_by_all_, finished) != finished) {
    reference_.erase(reference_.begin(), reference_.lower_bound(finished));
    last_progress_ = now;
    has_warned_ = false;
  }
  for (std::size_t index = 0; index < members_.size(); ++index) {
    if (members_[index].is_gone && members_[index].started < started_by_any_) {
      return errors::left(topology_, set_->ranks[index]);
    }
  }
  if (!has_stalled_for(deadline, now)) return std::nullopt;
  auto [ranks, account] = stall();
  return Error(ErrorCode::aborted,
               concat(account, " within ", deadline.value_or(Duration()), " (ROUNDEL_NCCL_TIMEOUT)",
                      kRemedy),
               std::move(ranks));
}

std::optional<std::string> PlanMonitor::take_warning(Duration now) {
  if (!has_stalled_for(warning_, now) || std::exchange(has_warned_, true)) return std::nullopt;
  return concat("stalled for ", warning_.value_or(Duration()), ": ", stall().second);
}

void PlanMonitor::compare(Member& member, const LaunchLog& log) {
  const std::uint64_t first = log.started - log.entries.size();
  const auto differs = [&](const auto& known) {
    return log.entries[known.first - first] != known.second;
  };
  const auto begin = reference_.lower_bound(first);
  const auto end = reference_.lower_bound(log.started);
  // Each entry covers the earlier ones, so the last that both logs have decides.
  if (begin != end && differs(*std::prev(end))) {
    const std::uint64_t launch = std::find_if(begin, end, differs)->first;
    member.difference = {launch, log.entries[launch - first]};
    return;
  }
  for (std::uint64_t launch = std::max(first, started_by_any_); launch < log.started; ++launch) {
    reference_.emplace_hint(reference_.end(), launch, log.entries[launch - first]);
  }
}

Error PlanMonitor::divergence() const {
  const std::uint64_t launch = diverged_.value_or(std::pair<std::uint64_t, Duration>()).first;
  const LogEntry expected = reference_.at(launch);
  std::vector<Rank> ranks;
  std::vector<std::string> labels;
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const auto& [started, finished, is_gone, difference] = members_[index];
    if (started <= launch) continue;
    const LogEntry entry =
        difference && difference->first == launch ? difference->second : expected;
    // Equal plans with different hashes mean that the logs have lost the launch that differed.
    const bool differs_earlier = entry != expected && plan_of(entry) == plan_of(expected);
    ranks.push_back(set_->ranks[index]);
    labels.push_back(concat(label(entry), differs_earlier ? " after other launches" : ""));
  }
  auto [account, blamed] = topology_.describe_mismatch(ranks, labels);
  return {ErrorCode::aborted,
          concat("the ranks launched different plans, so the results since then are invalid: ",
                 account, kRemedy),
          std::move(blamed)};
}

std::pair<std::vector<Rank>, std::string> PlanMonitor::stall() const {
  const auto known = reference_.find(finished_by_all_);
  const std::string launch = known != reference_.end() ? label(known->second) : "a plan";
  std::vector<Rank> behind;
  for (std::size_t index = 0; index < members_.size(); ++index) {
    if (members_[index].started <= finished_by_all_) behind.push_back(set_->ranks[index]);
  }
  if (behind.empty()) {
    return {set_->ranks,
            concat("NCCL has not finished ", launch, " among ", topology_.name(set_->ranks))};
  }
  return {behind, concat("the GPU of ", topology_.name(behind), " has not started ", launch)};
}

bool PlanMonitor::has_stalled_for(Timeout limit, Duration now) const {
  return limit && started_by_any_ > finished_by_all_ && now - last_progress_ >= *limit;
}

std::string PlanMonitor::label(LogEntry entry) const {
  const std::string plan = concat("plan ", static_cast<std::uint32_t>(plan_of(entry)));
  const auto known = labels_.find(plan_of(entry));
  return known != labels_.end() ? concat(known->second, " (", plan, ")") : plan;
}

}  // namespace roundel
