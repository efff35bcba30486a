#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/ids.h"

namespace roundel {

/// A rank's global, local and cross-host numbers, as Horovod's interface defines them.
struct Placement {
  Rank rank = 0;
  Rank size = 1;
  /// Among the ranks of its host.
  Rank local_rank = 0;
  Rank local_size = 1;
  /// Among the ranks that have the same local rank, one on each host.
  Rank cross_rank = 0;
  Rank cross_size = 1;
  /// Whether all hosts have the same number of ranks.
  bool homogeneous = true;

  bool operator==(const Placement&) const = default;
};

/// Maps each rank to its host. It is immutable and cheap to copy, so any thread may use it.
class Topology {
 public:
  explicit Topology(std::vector<std::string> host_of_rank);

  [[nodiscard]] Rank size() const { return static_cast<Rank>(ranks_->size()); }
  [[nodiscard]] const std::string& host(Rank rank) const { return at(rank).host; }
  [[nodiscard]] Placement place(Rank rank) const { return at(rank).placement; }

  /// "rank 3 (node7)"
  [[nodiscard]] std::string name(Rank rank) const;
  /// "ranks 0-2, 5", or the form above for a single rank. `ranks` must be sorted.
  [[nodiscard]] std::string name(std::span<const Rank> ranks) const;

  struct Mismatch {
    /// "ranks 0-2 gave A, rank 3 (node7) gave B"
    std::string description;
    std::vector<Rank> ranks;
  };
  /// Describes a disagreement in which `ranks[i]` gave `values[i]`. The ranks to blame are those
  /// that did not give the most common value, or all of them in a tie.
  [[nodiscard]] Mismatch describe_mismatch(std::span<const Rank> ranks,
                                           std::span<const std::string> values) const;

 private:
  struct RankInfo {
    std::string host;
    Placement placement;
  };

  [[nodiscard]] const RankInfo& at(Rank rank) const {
    return ranks_->at(static_cast<std::size_t>(rank));
  }

  std::shared_ptr<const std::vector<RankInfo>> ranks_;
};

}  // namespace roundel
