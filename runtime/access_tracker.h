#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "runtime/handles.h"

namespace roundel {

/// Finds the unfinished operations of a group that use the same memory as a new one, where at least
/// one of the two writes. It compares the tensors' extents, so tensors that only interleave count
/// as overlapping. Not thread-safe.
class AccessTracker {
 public:
  struct Conflicts {
    /// Whether two collectives conflict. They run in order anyway, but must not be fused.
    bool starts_batch = false;
    /// The others. Nothing orders a send or receive, so these must finish first.
    std::vector<std::shared_ptr<Operation>> to_finish;
  };

  /// Records the operation, and returns its conflicts with the earlier ones.
  Conflicts add(const std::shared_ptr<Operation>& operation);

 private:
  struct Access {
    const std::byte* begin;
    const std::byte* end;
    bool is_write;
    bool is_dense;
    std::weak_ptr<Operation> operation;
  };

  /// Disjoint accesses, by their `end`. A later collective takes over those that it overlaps, since
  /// it finishes after them.
  using Ranges = std::map<const std::byte*, Access, std::less<>>;

  void find_conflicts(const Access& access, bool is_transfer, Conflicts& conflicts) const;
  static void insert(Ranges& ranges, Access access);

  Ranges collective_reads_;
  Ranges collective_writes_;
  std::weak_ptr<Operation> last_collective_;
  /// Sends and receives finish in any order, so each is kept.
  std::vector<Access> transfers_;
  /// Scratch space, kept to reuse its allocation.
  std::vector<Access> accesses_;
};

}  // namespace roundel
