#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/ids.h"

namespace roundel {

/// Where one rank stands in the job.
struct Placement {
  Rank rank = 0;
  Rank size = 1;
  /// Among the ranks of its host.
  Rank local_rank = 0;
  Rank local_size = 1;
  /// Among the ranks that have its local rank.
  Rank cross_rank = 0;
  Rank cross_size = 1;
  /// Whether all hosts have as many ranks.
  bool homogeneous = true;

  bool operator==(const Placement&) const = default;
};

/// Which host each rank runs on. It never changes, and is cheap to copy.
class Topology {
 public:
  explicit Topology(std::vector<std::string> host_of_rank)
      : hosts_(std::make_shared<const std::vector<std::string>>(std::move(host_of_rank))) {}

  [[nodiscard]] Rank size() const { return static_cast<Rank>(hosts_->size()); }
  [[nodiscard]] const std::string& host(Rank rank) const {
    return hosts_->at(static_cast<std::size_t>(rank));
  }
  [[nodiscard]] Placement place(Rank rank) const;

  /// "rank 3 (node7)"
  [[nodiscard]] std::string name(Rank rank) const;
  /// "ranks 0-2, 5" for several, which must be sorted.
  [[nodiscard]] std::string name(std::span<const Rank> ranks) const;

  /// "ranks 0-2 gave A, rank 3 (node7) gave B", and the ranks outside the largest camp (all of
  /// them if camps tie). `ranks[i]` gave `values[i]`.
  struct Dissent {
    std::string account;
    std::vector<Rank> ranks;
  };
  [[nodiscard]] Dissent who_gave_what(std::span<const Rank> ranks,
                                      std::span<const std::string> values) const;

 private:
  std::shared_ptr<const std::vector<std::string>> hosts_;
};

}  // namespace roundel
