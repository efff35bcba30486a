#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "base/gpu_progress.h"

namespace roundel::simulation {

/// A rank's GPU, which runs the plans of the global set one at a time and logs them.
struct SimulatedGpu {
  std::deque<PlanId> queued;
  std::vector<LogEntry> log;
  std::size_t finished = 0;
  LaunchLog reported;

  [[nodiscard]] bool is_running() const { return finished < log.size(); }
  [[nodiscard]] bool is_idle() const { return queued.empty() && !is_running(); }

  bool start_next() {
    if (is_running() || queued.empty()) return false;
    log.push_back(next_entry(log.empty() ? LogEntry{} : log.back(), queued.front()));
    queued.pop_front();
    return true;
  }

  /// Returns the log up to launch `started`, if that or `finished` has changed.
  std::optional<GpuProgress> take_progress(std::size_t started) {
    if (started == reported.started && finished == reported.finished) return std::nullopt;
    const auto entries = std::span(log).first(started).subspan(reported.started);
    reported = {SetId::world, started, finished, {entries.begin(), entries.end()}};
    return GpuProgress{.logs = {reported}};
  }
};

}  // namespace roundel::simulation
