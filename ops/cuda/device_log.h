#pragma once

#include <array>
#include <cstdint>

#include "base/gpu_progress.h"

namespace roundel::cuda {

inline constexpr const char* kLogKernelName = "roundel_log";

/// The launch log of one process set's plans. It is in pinned host memory, where a kernel writes it
/// before and after each launch. So the host also sees the launches that a CUDA graph replays.
struct DeviceLog {
  static constexpr std::uint64_t kEntries = 8192;

  std::uint64_t started = 0;
  std::uint64_t finished = 0;
  /// Nonzero once a launch has started before the previous one had finished.
  std::uint64_t has_overlap = 0;
  /// A ring of `LogEntry` values, in which launch n is at n % kEntries.
  std::array<std::uint64_t, kEntries> entries{};
};

/// The argument of the log kernel.
struct LogArgs {
  DeviceLog* log;
  PlanId plan;
  bool is_start;
};

}  // namespace roundel::cuda
