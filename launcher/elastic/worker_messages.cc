#include "launcher/elastic/worker_messages.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace roundel::launcher {
namespace {

constexpr auto kReportKinds =
    std::to_array<std::string_view>({"waiting", "running", "leaving", "raised", "finished"});
constexpr auto kNoticeKinds =
    std::to_array<std::string_view>({"place", "recall", "change", "done", "again", "leave", "end"});

}  // namespace

std::optional<Report> Report::parse(std::string_view text) try {
  const auto note = nlohmann::ordered_json::parse(text);
  const auto* const kind = std::ranges::find(kReportKinds, note.value("kind", ""));
  if (kind == kReportKinds.end()) return std::nullopt;
  Report report{.kind = static_cast<Kind>(kind - kReportKinds.begin()),
                .error = note.value("error", ""),
                .suspects = note.value("suspects", std::vector<Rank>()),
                .commits = note.value("commits", std::int64_t{0}),
                .is_bug = note.value("is_bug", false)};
  if (note.contains("steps_redone")) report.steps_redone = note["steps_redone"].get<std::int64_t>();
  if (note.contains("milliseconds_lost")) {
    report.time_lost = std::chrono::milliseconds(note["milliseconds_lost"].get<std::int64_t>());
  }
  return report;
} catch (const nlohmann::ordered_json::exception&) {
  return std::nullopt;
}

std::string Notice::encode() const {
  const nlohmann::ordered_json note{{"kind", kNoticeKinds.at(static_cast<std::size_t>(kind))},
                                    {"variables", variables},
                                    {"has_arrivals", has_arrivals},
                                    {"reason", reason}};
  return note.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace roundel::launcher
