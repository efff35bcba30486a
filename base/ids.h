#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace roundel {

/// A process's number in the whole job, also when it is used within a process set.
using Rank = std::int32_t;

inline constexpr Rank kCoordinatorRank = 0;

/// One rank's number for one of its operations. It is also the handle of the C API.
enum class OperationId : std::uint64_t {};

/// Names a process set on the wire. Unlike the ids that users see, it is never reused.
enum class SetId : std::uint32_t { world = 0 };

/// 0, 1, ..., size - 1
inline std::vector<Rank> ranks_below(Rank size) {
  std::vector<Rank> ranks(static_cast<std::size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace roundel
