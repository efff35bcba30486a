#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "base/ids.h"

namespace roundel {

/// Operations that the members of one process set have agreed to run together, as one member sees
/// them. All have the same kind, device, reduction and root.
struct Batch {
  /// The position in the job-wide order of batches. Only the coordinator's batches have one.
  std::uint64_t number = 0;
  std::vector<OperationId> ids;
  /// allgather, alltoall: for each tensor of each operation, the rows that come from each member.
  std::vector<std::int64_t> rows;
  /// The members that take no part because they have called join, sorted.
  std::vector<Rank> joined;
  /// Whether the ranks agreed on it by a vote, without the coordinator.
  bool by_vote = false;

  static auto fields(auto& self) { return std::tie(self.number, self.ids, self.rows, self.joined); }
  bool operator==(const Batch&) const = default;
};

}  // namespace roundel
