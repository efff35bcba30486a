#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ops/transport/fabric.h"
#include "process_sets/process_set.h"

namespace roundel {

/// Ranks that one transport connects, as one of them sees them. Its members count from 0.
struct Team {
  Transport& transport;
  /// What the transport calls each member.
  std::span<const Rank> ranks;
  std::size_t me;
  const WaitCallback& on_wait;

  [[nodiscard]] std::size_t size() const { return ranks.size(); }
};

/// The members of a process set that take part in a batch, by host, as one of them sees them.
class CollectiveContext : NonMovable {
 public:
  struct Place {
    std::size_t host;
    /// Among the set's members on that host.
    std::size_t index;
  };

  /// `joined` are the ranks that take no part, sorted.
  CollectiveContext(const Fabric& fabric, const ProcessSet& set, std::span<const Rank> joined,
                    Rank rank, const WaitCallback& on_wait);

  [[nodiscard]] const ProcessSet& set() const { return set_; }
  [[nodiscard]] const Fabric& fabric() const { return fabric_; }
  /// Those that take part.
  [[nodiscard]] std::span<const Rank> ranks() const { return ranks_; }
  [[nodiscard]] Rank own_rank() const { return ranks_[me_]; }
  /// This rank's place in `ranks`.
  [[nodiscard]] std::size_t own_number() const { return me_; }
  [[nodiscard]] std::size_t absent() const { return set_.size() - ranks_.size(); }
  /// This rank's, in the set.
  [[nodiscard]] std::size_t own_index() const { return set_.index_of(own_rank()); }
  /// A rank's number in `everyone`.
  [[nodiscard]] std::size_t member_of(Rank rank) const {
    return static_cast<std::size_t>(std::ranges::lower_bound(ranks_, rank) - ranks_.begin());
  }
  /// Of one item for each member of the set, keeps those of `everyone`.
  template <typename Item>
  [[nodiscard]] std::vector<Item> of_present(std::vector<Item> items) const {
    if (absent() == 0) return items;
    std::vector<Item> kept;
    for (const Rank rank : ranks_) kept.push_back(std::move(items[set_.index_of(rank)]));
    return kept;
  }

  [[nodiscard]] bool spans_hosts() const { return hosts_.size() > 1; }
  [[nodiscard]] bool is_deterministic() const { return fabric_.deterministic; }
  /// All that take part: through the network if they span hosts, and otherwise through shared
  /// memory.
  [[nodiscard]] Team everyone() const;

  // These are for a set that spans hosts.
  /// Its members on this host, through shared memory.
  [[nodiscard]] Team neighbours() const;
  /// For each host, its members of `everyone`.
  [[nodiscard]] const std::vector<std::vector<std::size_t>>& hosts() const { return hosts_; }
  [[nodiscard]] Place place(std::size_t member) const { return places_[member]; }

 private:
  const Fabric& fabric_;
  const ProcessSet& set_;
  /// Only filled if some have joined.
  std::vector<Rank> present_;
  std::span<const Rank> ranks_;
  std::size_t me_ = 0;
  const WaitCallback& on_wait_;
  // These stay empty if the whole job is on one host.
  std::vector<std::vector<std::size_t>> hosts_;
  std::vector<Place> places_;
  std::vector<Rank> local_ranks_;
};

}  // namespace roundel
