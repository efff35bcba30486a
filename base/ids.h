#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace roundel {

/// A process's number in the whole job. Ranks are not renumbered within a process set.
using Rank = std::int32_t;

inline constexpr Rank kCoordinatorRank = 0;

/// Identifies an operation within one rank. The C API's handles are these ids.
enum class OperationId : std::uint64_t {};

/// Names a process set on the wire. Unlike the ids that users see, it is never reused.
enum class SetId : std::uint32_t { world = 0 };

/// Identifies a plan on all its members. It is the number of the batch that created the plan.
enum class PlanId : std::uint32_t {};

/// Returns 0, 1, ..., size - 1.
inline std::vector<Rank> ranks_below(Rank size) {
  std::vector<Rank> ranks(static_cast<std::size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace roundel
