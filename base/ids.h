#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <tuple>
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

/// Identifies a vote on all ranks. See controller/vote_terms.h.
struct VoteId {
  std::uint32_t term = 0;
  std::uint64_t index = 0;

  static auto fields(auto& self) { return std::tie(self.term, self.index); }
  bool operator==(const VoteId&) const = default;
};

/// What a rank that is in a vote should do.
enum class VoteAdvice : std::uint8_t {
  wait,
  /// Other requests are waiting behind the vote, or a rank is late.
  end_if_possible,
  /// No rank will finish the vote with an agreement.
  give_up,
};

/// Returns 0, 1, ..., size - 1.
inline std::vector<Rank> ranks_below(Rank size) {
  std::vector<Rank> ranks(static_cast<std::size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace roundel
