#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "base/ids.h"

namespace roundel {

/// Operations that all members of one set have agreed to run as one, as one member sees them.
/// They have the same kind, device, reduction and root.
struct Batch {
  /// Its place in the one order of all sets' batches, if the coordinator has made it.
  std::uint64_t number = 0;
  std::vector<OperationId> ids;
  /// allgather, alltoall: for each tensor of each operation, the rows that come from each member.
  std::vector<std::int64_t> rows;
  /// The members that take no part, because they have joined. Sorted.
  std::vector<Rank> joined;

  static auto fields(auto& self) { return std::tie(self.number, self.ids, self.rows, self.joined); }
  bool operator==(const Batch&) const = default;
};

}  // namespace roundel
