#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/ids.h"

namespace roundel {

/// The ranks that take part in an operation. It never changes once it is registered.
struct ProcessSet {
  SetId id{};
  /// The id that users see. It is free for another set once this one is removed.
  std::int32_t public_id = 0;
  /// Sorted. A member's index in the set is its place here.
  std::vector<Rank> ranks;

  [[nodiscard]] std::size_t size() const { return ranks.size(); }
  [[nodiscard]] bool contains(Rank rank) const { return std::ranges::binary_search(ranks, rank); }
  [[nodiscard]] std::size_t index_of(Rank member) const {
    return static_cast<std::size_t>(std::ranges::lower_bound(ranks, member) - ranks.begin());
  }
};

/// Operations hold on to their set, which may be removed while they still run.
using SharedSet = std::shared_ptr<const ProcessSet>;

/// Some members of a set, for an operation that is the set's but concerns only them.
inline SharedSet part_of(const ProcessSet& set, std::vector<Rank> ranks) {
  return std::make_shared<const ProcessSet>(
      ProcessSet{.id = set.id, .public_id = set.public_id, .ranks = std::move(ranks)});
}

}  // namespace roundel
