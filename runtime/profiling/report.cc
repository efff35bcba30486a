#include "runtime/profiling/report.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <utility>

namespace roundel::profiling {
namespace {

/// Bounds the memory used if the application invents a new name for each call.
constexpr std::size_t kMaxNames = 10'000;
constexpr std::size_t kRanksShown = 8;
constexpr std::size_t kTensorsShown = 5;
constexpr std::size_t kMinTimesNotFinite = 5;
constexpr double kMebibyte = 1 << 20;

double seconds_of(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

/// The part of the time from `start` to `end` that is after `counted_until`, which moves to `end`.
Duration not_yet_counted(Clock::time_point start, Clock::time_point end,
                         Clock::time_point& counted_until) {
  const Duration fresh = std::max(end - std::max(start, counted_until), Duration());
  counted_until = std::max(counted_until, end);
  return fresh;
}

template <typename... Values>
std::string formatted(const char* format, Values... values) {
  std::array<char, 200> text{};
  return std::snprintf(text.data(), text.size(), format, values...) < 0 ? "" : text.data();
}

}  // namespace

double Report::RankStats::typical_seconds() const {
  return lateness > Duration() ? squared_seconds / seconds_of(lateness) : 0;
}

Report::Report(const Topology& topology)
    : topology_(topology), ranks_(static_cast<std::size_t>(topology.size())) {}

void Report::add(const Negotiated& negotiated) {
  std::vector<Arrival> arrivals = negotiated.arrivals;
  std::ranges::sort(arrivals, {}, &Arrival::time);
  const Arrival last = arrivals.back();
  arrivals.pop_back();
  // A receive is often posted long before its send, which does not make the sender late.
  if (negotiated.operation->kind == Kind::send_recv) arrivals.clear();

  Duration longest{};
  for (const auto& [rank, time] : arrivals) {
    RankStats& stats = ranks_[static_cast<std::size_t>(rank)];
    const Duration waited = not_yet_counted(time, last.time, stats.counted_until);
    stats.waited += waited;
    stats.waited_for[last.rank] += waited;
    longest = std::max(longest, waited);
  }
  if (!arrivals.empty()) {
    RankStats& straggler = ranks_[static_cast<std::size_t>(last.rank)];
    ++straggler.times_last;
    const Duration late = not_yet_counted(arrivals.back().time, last.time, straggler.late_until);
    straggler.lateness += late;
    straggler.squared_seconds += seconds_of(late) * seconds_of(late);
  }
  for (Cost* cost : {&cost_of(*negotiated.operation), &total_}) {
    ++cost->calls;
    cost->waiting += longest;
  }
}

void Report::add(const Transferred& transferred) {
  // Divide the batch's time among its operations by size.
  std::size_t shares = 0;
  for (const SharedDescriptor& operation : transferred.operations) shares += operation->bytes() + 1;
  for (const SharedDescriptor& operation : transferred.operations) {
    const std::size_t bytes = operation->bytes();
    const double share = static_cast<double>(bytes + 1) / static_cast<double>(shares);
    for (Cost* cost : {&cost_of(*operation), &total_}) {
      cost->bytes += bytes;
      cost->transfer +=
          std::chrono::duration_cast<Duration>((transferred.end - transferred.start) * share);
    }
  }
}

void Report::add(const NotFinite& not_finite) {
  ++times_not_finite_;
  if (not_finite.sources.size() != 1) return;
  ++ranks_[static_cast<std::size_t>(not_finite.sources.front())].times_not_finite;
}

std::string Report::json() const {
  using Json = nlohmann::ordered_json;
  const auto describe = [](const Cost& cost) {
    return Json{{"calls", cost.calls},
                {"bytes", cost.bytes},
                {"waiting_seconds", seconds_of(cost.waiting)},
                {"transfer_seconds", seconds_of(cost.transfer)}};
  };
  Json report = describe(total_);
  report["times_not_finite"] = times_not_finite_;
  for (Rank rank = 0; rank < topology_.size(); ++rank) {
    const RankStats& stats = ranks_[static_cast<std::size_t>(rank)];
    std::vector<double> waited_for(ranks_.size());
    for (const auto& [other, time] : stats.waited_for) {
      waited_for[static_cast<std::size_t>(other)] = seconds_of(time);
    }
    report["ranks"].push_back({{"host", topology_.host(rank)},
                               {"waiting_seconds", seconds_of(stats.waited)},
                               {"waiting_seconds_by_rank", waited_for},
                               {"times_last", stats.times_last},
                               {"late_seconds", seconds_of(stats.lateness)},
                               {"typical_late_seconds", stats.typical_seconds()},
                               {"times_not_finite", stats.times_not_finite}});
  }
  report["tensors"] = Json::array();
  for (const auto& [name, cost] : costliest(kMaxNames + 1)) {
    report["tensors"].emplace_back(describe(cost))["name"] = name;
  }
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string Report::table() const {
  const double mebibytes = static_cast<double>(total_.bytes) / kMebibyte;
  const double transfer = seconds_of(total_.transfer);
  std::string text =
      formatted("Roundel's report: %zu operations moved %.1f MiB in %.3f s, at %.0f MiB/s\n",
                total_.calls, mebibytes, transfer, transfer > 0 ? mebibytes / transfer : 0);

  const auto of = [&](Rank rank) -> const RankStats& {
    return ranks_[static_cast<std::size_t>(rank)];
  };
  std::vector<Rank> ranks = ranks_below(topology_.size());
  std::ranges::sort(ranks, {}, [&](Rank rank) { return std::pair(-of(rank).lateness, rank); });
  ranks.resize(std::min(ranks.size(), kRanksShown));
  constexpr const char* kRankRow = "  %-24s %10s %11s %11s %14s\n";
  text += formatted(kRankRow, "", "waited, s", "mostly for", "late, s", "typically, ms");
  for (const Rank rank : ranks) {
    const RankStats& stats = of(rank);
    const auto max = std::ranges::max_element(stats.waited_for, {},
                                              [](const auto& entry) { return entry.second; });
    const std::string straggler = max == stats.waited_for.end() ? "" : concat("rank ", max->first);
    text += formatted("  %-24.24s %10.3f %11s %11.3f %14.1f\n", topology_.name(rank).c_str(),
                      seconds_of(stats.waited), straggler.c_str(), seconds_of(stats.lateness),
                      stats.typical_seconds() * 1e3);
  }

  text += formatted(kRankRow, "costliest tensors", "waiting, s", "transfer, s", "calls", "MiB");
  for (const auto& [name, cost] : costliest(kTensorsShown)) {
    text += formatted("  %-24.120s %10.3f %11.3f %11zu %14.1f\n", escape_controls(name).c_str(),
                      seconds_of(cost.waiting), seconds_of(cost.transfer), cost.calls,
                      static_cast<double>(cost.bytes) / kMebibyte);
  }
  return text + describe_not_finite();
}

std::string Report::describe_not_finite() const {
  const auto worst = std::ranges::max_element(ranks_, {}, &RankStats::times_not_finite);
  // A loss scaler overflows on purpose now and then, and any rank may be the first to.
  const std::size_t times = worst->times_not_finite;
  if (times < kMinTimesNotFinite || 10 * times < 8 * times_not_finite_) return "";
  return concat("  Gradients were not finite in ", times_not_finite_, " steps, and in ", times,
                " of them only those of ",
                topology_.name(static_cast<Rank>(worst - ranks_.begin())), "\n");
}

Report::Cost& Report::cost_of(const Descriptor& operation) {
  std::string title = title_of(operation);
  if (costs_.size() >= kMaxNames && !costs_.contains(title)) title = "all others";
  return costs_[title];
}

std::vector<std::pair<std::string, Report::Cost>> Report::costliest(std::size_t count) const {
  std::vector<std::pair<std::string, Cost>> costs(costs_.begin(), costs_.end());
  std::ranges::sort(costs, std::greater(),
                    [](const auto& each) { return each.second.waiting + each.second.transfer; });
  costs.resize(std::min(costs.size(), count));
  return costs;
}

}  // namespace roundel::profiling
