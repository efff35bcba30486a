#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "ops/collectives/fabric.h"
#include "process_sets/process_set.h"

namespace roundel {

/// Ranks that share memory. A "member" is an index into `ranks`, and `me` is this rank's.
struct RankGroup {
  ShmTransport& transport;
  /// The transport's own number for each member.
  std::span<const Rank> ranks;
  std::size_t me;
  const WaitCallback& on_wait;

  [[nodiscard]] std::size_t size() const { return ranks.size(); }
};

/// Describes the ranks that take part in one batch: the members of its process set that have not
/// joined, and their hosts. It is immutable, and belongs to the thread that runs the batch.
class CollectiveContext : NonMovable {
 public:
  /// `joined` lists the ranks that have called join and so take no part. It must be sorted.
  CollectiveContext(const Fabric& fabric, const ProcessSet& set, std::span<const Rank> joined,
                    Rank rank, const WaitCallback& on_wait);

  [[nodiscard]] const ProcessSet& set() const { return set_; }
  [[nodiscard]] const Fabric& fabric() const { return fabric_; }
  /// The active members: those that have not joined.
  [[nodiscard]] std::span<const Rank> ranks() const { return ranks_; }
  [[nodiscard]] Rank own_rank() const { return ranks_[me_]; }
  /// This rank's index in `ranks`.
  [[nodiscard]] std::size_t own_member() const { return me_; }
  [[nodiscard]] std::size_t joined_count() const { return set_.size() - ranks_.size(); }
  /// This rank's index among all members of the set, including those that have joined.
  [[nodiscard]] std::size_t index_in_set() const { return set_.index_of(own_rank()); }
  /// The index of `rank` in `ranks`.
  [[nodiscard]] std::size_t member_of(Rank rank) const {
    return static_cast<std::size_t>(std::ranges::lower_bound(ranks_, rank) - ranks_.begin());
  }
  /// Takes one item for each member of the set, and returns those of the active members.
  template <typename Item>
  [[nodiscard]] std::vector<Item> without_joined(std::vector<Item> items) const {
    if (joined_count() == 0) return items;
    std::vector<Item> kept;
    for (const Rank rank : ranks_) kept.push_back(std::move(items[set_.index_of(rank)]));
    return kept;
  }

  [[nodiscard]] const WaitCallback& on_wait() const { return on_wait_; }

  [[nodiscard]] bool spans_hosts() const { return layout_ != nullptr && layout_->hosts.size() > 1; }
  /// The active members on this host. Unless `spans_hosts()`, that is all of them.
  [[nodiscard]] RankGroup local_group() const;

  // These are valid only if `spans_hosts()`.
  [[nodiscard]] const HostLayout& layout() const { return *layout_; }
  [[nodiscard]] HostLayout::Position position() const { return layout_->positions[me_]; }
  /// The member that serves rail `rail` on `host`. Rail i has the i-th member of every host. On a
  /// host with fewer members than that, some members serve several rails.
  [[nodiscard]] std::size_t member_on_rail(std::size_t host, std::size_t rail) const {
    const std::vector<std::size_t>& members = layout_->hosts[host];
    return members[rail % members.size()];
  }

 private:
  const Fabric& fabric_;
  const ProcessSet& set_;
  /// The storage for `ranks_` if some members have joined.
  std::vector<Rank> active_;
  std::span<const Rank> ranks_;
  std::size_t me_ = 0;
  const WaitCallback& on_wait_;
  /// Null if the whole job is on one host.
  const HostLayout* layout_ = nullptr;
  /// The storage for `layout_` if that is not the global set's.
  std::optional<HostLayout> own_layout_;
};

}  // namespace roundel
