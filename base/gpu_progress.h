#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "base/ids.h"

namespace roundel {

/// One launch of a plan, as the GPU logs it: the plan's id in the low half, and in the high half a
/// hash of all launches so far. So two logs that agree on one entry agree on all earlier ones.
enum class LogEntry : std::uint64_t {};

constexpr LogEntry next_entry(LogEntry previous, PlanId plan) {
  const auto bits = static_cast<std::uint64_t>(previous);
  const std::uint64_t hash = (bits + (bits >> 32U) + 1) * 0x9E37'79B9'7F4A'7C15U;
  return LogEntry{(hash >> 32U << 32U) | static_cast<std::uint32_t>(plan)};
}

constexpr PlanId plan_of(LogEntry entry) {
  return static_cast<PlanId>(static_cast<std::uint32_t>(entry));
}

/// The launches of one process set's plans that a rank's GPU has reached, graph replays included.
struct LaunchLog {
  SetId set{};
  std::uint64_t started = 0;
  std::uint64_t finished = 0;
  /// The newest of the started launches, oldest first.
  std::vector<LogEntry> entries;

  static auto fields(auto& self) {
    return std::tie(self.set, self.started, self.finished, self.entries);
  }
};

/// What a rank tells the coordinator about its GPU, with a heartbeat, if anything has changed.
struct GpuProgress {
  /// Whether an agreed operation has long been waiting for the application's earlier kernels.
  bool is_stuck = false;
  std::vector<LaunchLog> logs;

  static auto fields(auto& self) { return std::tie(self.is_stuck, self.logs); }
};

}  // namespace roundel
