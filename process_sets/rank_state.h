#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "process_sets/topology.h"

namespace roundel {

/// What a rank is doing, as it tells the coordinator or the launcher on request.
struct RankState {
  int pid = 0;
  /// The label of an operation, or empty if none has finished yet.
  std::string last_finished;
  /// The operations that are submitted but not done, or empty.
  std::string unfinished;
  /// Lines from the binding, if it has any.
  std::string stacks;
  /// Whether a thread is doing something other than wait for another thread or for an operation.
  bool has_active_thread = false;

  static auto fields(auto& self) {
    return std::tie(self.pid, self.last_finished, self.unfinished, self.stacks,
                    self.has_active_thread);
  }
};

/// A rank's answer to the launcher. Only rank 0 has the last two parts.
struct Inspection {
  RankState state;
  /// Which ranks have not called which operations, or empty.
  std::string missing_calls;
  /// The report's table, if the report is on.
  std::string report;

  static auto fields(auto& self) { return std::tie(self.state, self.missing_calls, self.report); }
};

/// Returns indented lines, each after a newline. Ranks in the same state share one paragraph, and
/// the rarest states come first, because a stuck rank is usually the odd one out.
std::string describe_states(const Topology& topology, const std::map<Rank, RankState>& states,
                            std::size_t max_paragraphs);

}  // namespace roundel
