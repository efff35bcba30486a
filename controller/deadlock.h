#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "controller/request_table.h"
#include "process_sets/topology.h"

namespace roundel {

struct Deadlock {
  /// The operations in which the ranks are blocked.
  std::vector<SharedDescriptor> operations;
  /// Says what each rank waits for. Its `ranks()` are the deadlocked ranks.
  Error error;
};

/// Looks for blocked ranks that wait for each other. Another thread of a blocked rank may still
/// make the missing call, so a cycle only counts among ranks for which `is_overdue` is true.
std::optional<Deadlock> find_deadlock(std::span<Entry* const> open_entries,
                                      const std::function<bool(Rank)>& is_overdue,
                                      const Topology& topology);

}  // namespace roundel
