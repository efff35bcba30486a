#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/ids.h"

namespace roundel {

/// The public id of a group is this plus its `SetId`.
inline constexpr std::int32_t kFirstGroupId = 1 << 30;

/// The ranks that take part in an operation. It never changes once it is registered.
struct ProcessSet {
  SetId id{};
  /// The id that users see. Unlike `id`, it can be reused after the set is removed.
  std::int32_t public_id = 0;
  /// Sorted. A member's index in the set is its position in this list.
  std::vector<Rank> ranks;

  [[nodiscard]] std::size_t size() const { return ranks.size(); }
  [[nodiscard]] bool contains(Rank rank) const { return std::ranges::binary_search(ranks, rank); }
  [[nodiscard]] std::size_t index_of(Rank member) const {
    return static_cast<std::size_t>(std::ranges::lower_bound(ranks, member) - ranks.begin());
  }
};

/// Operations share ownership of their set, because it may be removed while they run.
using SharedSet = std::shared_ptr<const ProcessSet>;

/// Returns some members of `set` under the set's ids, for a send or receive within the set.
inline SharedSet subset_of(const ProcessSet& set, std::vector<Rank> ranks) {
  return std::make_shared<const ProcessSet>(
      ProcessSet{.id = set.id, .public_id = set.public_id, .ranks = std::move(ranks)});
}

}  // namespace roundel
