#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <vector>

#include "base/ids.h"

namespace roundel {

/// A list of numbers that takes little room if neighbours are equal, as most row counts are.
class RunLengths {
 public:
  void append(std::int64_t value, std::size_t count = 1) {
    if (runs_.empty() || runs_.back().value != value) runs_.push_back({.value = value});
    runs_.back().count += count;
  }

  [[nodiscard]] std::vector<std::int64_t> expand() const {
    std::vector<std::int64_t> values;
    for (const Run& run : runs_) values.insert(values.end(), run.count, run.value);
    return values;
  }

  static auto fields(auto& self) { return std::tie(self.runs_); }
  bool operator==(const RunLengths&) const = default;

 private:
  struct Run {
    std::int64_t value = 0;
    std::size_t count = 0;

    static auto fields(auto& self) { return std::tie(self.value, self.count); }
    bool operator==(const Run&) const = default;
  };

  std::vector<Run> runs_;
};

/// Operations that the members of one process set have agreed to run together, as one member sees
/// them. All have the same kind, device, reduction and root.
struct Batch {
  /// The position in the job-wide order of batches. Only the coordinator's batches have one.
  std::uint64_t number = 0;
  std::vector<OperationId> ids;
  /// allgather, alltoall: for each tensor of each operation, the rows that come from each member.
  RunLengths rows;
  /// The members that take no part because they have called join, sorted.
  std::vector<Rank> joined;
  /// The root of its operations. A receive from any rank learns its sender from this.
  Rank root = 0;
  /// Whether the ranks agreed on it by a vote, without the coordinator.
  bool by_vote = false;

  static auto fields(auto& self) {
    return std::tie(self.number, self.ids, self.rows, self.joined, self.root);
  }
  bool operator==(const Batch&) const = default;
};

}  // namespace roundel
